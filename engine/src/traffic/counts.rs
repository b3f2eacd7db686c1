//! Totals, and how much of each is recent.

use crate::table::sets::Refusal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub total: u64,
    last_period: u32,
    this_period: u32,
}

impl Count {
    pub fn recent(self) -> u64 {
        u64::from(self.last_period) + u64::from(self.this_period)
    }

    pub(super) fn add(&mut self, growth: u64) {
        self.total += growth;
        let growth = growth.try_into().unwrap_or(u32::MAX);
        self.this_period = self.this_period.saturating_add(growth);
    }

    pub(super) fn begin_period(&mut self) {
        self.last_period = std::mem::take(&mut self.this_period);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub new: Count,
    /// Boxed, because most frontends never refuse.
    refused: Option<Box<[Count; Refusal::ALL.len()]>>,
}

impl Counts {
    pub fn refused(&self) -> impl Iterator<Item = (Refusal, Count)> + use<> {
        let counts = self.refused.as_deref().copied().unwrap_or_default();
        Refusal::ALL.into_iter().zip(counts)
    }

    /// Without a refusal, they are new connections.
    pub(super) fn add(&mut self, refusal: Option<Refusal>, growth: u64) {
        match refusal {
            None => self.new.add(growth),
            Some(why) => self.refused.get_or_insert_default()[why as usize].add(growth),
        }
    }

    pub(super) fn begin_period(&mut self) {
        self.new.begin_period();
        if let Some(refused) = &mut self.refused {
            refused.iter_mut().for_each(Count::begin_period);
        }
    }
}

impl From<Count> for Counts {
    fn from(new: Count) -> Self {
        Self {
            new,
            ..Self::default()
        }
    }
}
