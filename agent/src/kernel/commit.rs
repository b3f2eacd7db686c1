//! Sends a batch, and finds out what became of it.

use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_engine::kernel::{CommitError, Rejection};
use sluice_engine::table::{self, Scope, Unit};
use sluice_proto::netlink::{Body, Family};
use sluice_proto::nftables::{Batch, Name, Operation};

use super::Socket;

/// A load larger than this goes in several batches, which bounds memory on both sides.
const BATCH_BYTES: usize = 1 << 20;

/// The operation that each run of messages came from, by the number of the message after it.
type Origins<'a> = Vec<(u32, &'a Unit, &'a Operation)>;

impl Socket {
    /// Commits as many of the units as fit into one batch, and returns how many that was.
    pub fn commit(&mut self, units: &[Unit]) -> Result<usize, CommitError> {
        // Leaves room for the message that ends the batch.
        let limit = self.send_limit - 64;
        let (mut batch, mut origins) = (Batch::new(self.sequence), Origins::new());
        let mut taken = 0;
        for unit in units {
            let mark = batch.mark();
            encode(unit, &table::NAME, &mut batch, &mut origins);
            if taken > 0 && batch.bytes() > limit.min(BATCH_BYTES) {
                batch.rewind(mark);
                break;
            }
            if batch.bytes() > limit {
                let rejection = Rejection::new(unit, &unit.operations[0], Errno::MSGSIZE);
                return Err(CommitError::Rejected(vec![rejection]));
            }
            taken += 1;
        }
        self.exchange(batch.messages(), &batch.finish(), &origins)?;
        Ok(taken)
    }

    /// Commits operations on another program's table, in one batch.
    pub fn commit_to(
        &mut self,
        family: Family,
        table: &Name,
        operations: Vec<Operation>,
    ) -> Result<(), CommitError> {
        self.send_one_batch(family, table, operations, Batch::finish)
    }

    /// Has the kernel check operations on a table of their own, and commit none of them.
    pub fn rehearse(
        &mut self,
        family: Family,
        operations: Vec<Operation>,
    ) -> Result<(), CommitError> {
        let table = Name::fixed("sluice-check");
        self.send_one_batch(family, &table, operations, Batch::rehearse)
    }

    fn send_one_batch(
        &mut self,
        family: Family,
        table: &Name,
        operations: Vec<Operation>,
        end: fn(Batch) -> Vec<u8>,
    ) -> Result<(), CommitError> {
        let Some(unit) = Unit::new(family, Scope::Table, operations) else {
            return Ok(());
        };
        let mut batch = Batch::new(self.sequence);
        let mut origins = Origins::new();
        encode(&unit, table, &mut batch, &mut origins);
        self.exchange(batch.messages(), &end(batch), &origins)
    }

    /// Errors come in the order of their messages, and the last message is always answered.
    pub(super) fn exchange(
        &mut self,
        count: u32,
        batch: &[u8],
        origins: &Origins<'_>,
    ) -> Result<(), CommitError> {
        let first = self.sequence;
        self.sequence = first.wrapping_add(count + 1);
        self.send(batch)
            .map_err(|errno| CommitError::Rejected(vec![Rejection::of_batch(errno)]))?;

        let (mut rejections, mut answered, mut overrun) = (Vec::new(), false, false);
        while !answered {
            let messages = match self.receive(RecvFlags::DONTWAIT) {
                Ok(messages) => messages,
                Err(Errno::NOBUFS) => {
                    overrun = true;
                    continue;
                }
                Err(_) => break,
            };
            for message in messages.flatten() {
                let number = message.sequence.wrapping_sub(first);
                answered |= number == count - 1;
                if let (true, Body::Failed { errno }) = (number < count, message.body) {
                    rejections.push(blame(origins, number, Errno::from_raw_os_error(errno)));
                }
            }
        }
        match (rejections.is_empty(), answered && !overrun) {
            (true, true) => Ok(()),
            (true, false) => Err(CommitError::Unconfirmed),
            (false, _) => Err(CommitError::Rejected(rejections)),
        }
    }
}

fn encode<'a>(unit: &'a Unit, table: &Name, batch: &mut Batch, origins: &mut Origins<'a>) {
    for operation in &unit.operations {
        batch.push(unit.family, table, operation);
        origins.push((batch.messages(), unit, operation));
    }
}

/// The message that begins a batch stands for all of it.
fn blame(origins: &Origins<'_>, number: u32, errno: Errno) -> Rejection {
    let origin = origins.get(origins.partition_point(|(end, ..)| *end <= number));
    match origin.filter(|_| number > 0) {
        Some((_, unit, operation)) => Rejection::new(unit, operation, errno),
        None => Rejection::of_batch(errno),
    }
}
