//! A name server that knows the API server, so that the agent's empty image has to resolve a name.

use std::net::UdpSocket;
use std::thread;

use crate::bed::ControlPlane;
use crate::network::{Host, plan};

const HEADER_BYTES: usize = 12;

/// The type A and the class IN.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];

/// Answers until the process ends.
pub fn serve(host: &Host) {
    let socket = host.netns.enter(|| UdpSocket::bind((host.ips.v4, 53)));
    let socket = socket.expect("listen for DNS queries");
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            if let Some(reply) = reply(&query[..length]) {
                let _ = socket.send_to(&reply, client);
            }
        }
    });
}

fn reply(query: &[u8]) -> Option<Vec<u8>> {
    let (header, rest) = query.split_at_checked(HEADER_BYTES)?;
    // A name, a type and a class. Go's resolver sends options after them.
    let question = rest.get(..rest.iter().position(|&byte| byte == 0)? + 1 + ADDRESS.len())?;
    let labels = ControlPlane::NAME.split('.').chain([""]);
    let labels =
        labels.map(|label| Some([&[label.len().try_into().ok()?], label.as_bytes()].concat()));
    let name = labels.collect::<Option<Vec<_>>>()?.concat();
    let found = question.strip_prefix(&name[..]) == Some(&ADDRESS);
    // An authoritative response that repeats the question, with one answer or none.
    let rest_of_header = [0x85, 0x80, 0, 1, 0, found.into(), 0, 0, 0, 0];
    let mut reply = [&header[..2], &rest_of_header, question].concat();
    if found {
        let (lifetime, length) = (60_u32.to_be_bytes(), 4_u16.to_be_bytes());
        let ip = plan::API_SERVER.v4.octets();
        reply.extend([question, &lifetime, &length, &ip].concat());
    }
    Some(reply)
}
