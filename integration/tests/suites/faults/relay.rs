//! Stands between an agent and the real API server, for the faults that the server will not produce.
//!
//! It speaks plain HTTP on the node's loopback, and closes each connection after one answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use prost::Message;
use sluice_integration::api::Api;
use sluice_integration::{Host, Ips, Launch};
use sluice_proto::kubernetes::Status;
use socket2::SockRef;
use ureq::http::Method;

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const JSON: &str = "application/json";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n";

/// Those that concern lists answer watches with 410, so that the agent has to list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Closes connections without an answer.
    Down,
    /// Answers 429, and asks for a pause of [`Relay::RETRY_AFTER_SECONDS`].
    Throttling,
    /// Leaves requests unanswered until the fault ends.
    Stalling,
    /// Ends each list halfway, with a clean close. A streaming one ends between two events.
    CuttingLists,
    /// Gives lists in pages of one object, and refuses every page but the first.
    LosingPages,
    /// A replica whose cache is stuck at this version. Consistent lists pass the cache by.
    Lagging(u64),
    /// Answers each watch with 200 and then this, and closes it.
    EndingWatches(Ending),
    /// Keeps watches open whatever happens to the server, and stalls other requests.
    Hiding,
    /// Answers in JSON, whatever was asked for.
    OnlyJson,
    /// Drops the parameters that ask for a streaming list, which leaves a plain watch.
    DroppingParameters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Nothing,
    Garbage,
    ErrorEvent(u32),
}

impl Ending {
    fn bytes(self) -> Vec<u8> {
        let frame = match self {
            Self::Nothing => return Vec::new(),
            Self::Garbage => b"garbage".to_vec(),
            Self::ErrorEvent(code) => {
                let status = Status {
                    code,
                    ..Status::default()
                };
                let object = [b"k8s\0".to_vec(), field(2, &status.encode_to_vec())].concat();
                [field(1, b"ERROR"), field(2, &field(1, &object))].concat()
            }
        };
        let length = u32::try_from(frame.len()).expect("a short frame");
        [&length.to_be_bytes(), &frame[..]].concat()
    }
}

fn field(number: u32, value: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &value.to_vec(), &mut encoded);
    encoded
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub time: Instant,
    /// The body of a POST.
    event: Option<Vec<u8>>,
}

impl Request {
    pub fn is_watch(&self) -> bool {
        self.parameter("watch").is_some()
    }

    pub fn is_streaming_list(&self) -> bool {
        self.parameter("sendInitialEvents").is_some()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        let mut pairs = self.path.split(['?', '&']);
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

#[derive(Default)]
struct State {
    fault: Fault,
    /// Since the fault began.
    requests: Vec<Request>,
    watches: Vec<TcpStream>,
}

struct Shared {
    api: Api,
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Relay {
    shared: Arc<Shared>,
    listener: TcpListener,
    address: SocketAddr,
}

impl Relay {
    pub const RETRY_AFTER_SECONDS: u64 = 1;

    pub fn start(api: &Api, node: &Host) -> Self {
        let bind = || TcpListener::bind((Ips::LOOPBACK.v4, 0));
        let listener = node.netns.enter(bind).expect("a free port");
        let shared = Arc::new(Shared {
            api: api.clone(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let (door, server) = (listener.try_clone().expect("a copy"), shared.clone());
        thread::spawn(move || {
            for stream in door.incoming().map_while(Result::ok) {
                let server = server.clone();
                // An error only means that the agent has hung up.
                thread::spawn(move || server.answer(&stream));
            }
        });
        Self {
            address: listener.local_addr().expect("an address"),
            shared,
            listener,
        }
    }

    pub fn launch(&self, launch: Launch) -> Launch {
        launch.flag(&format!("--master=http://{}", self.address))
    }

    /// Any fault but `Hiding` begins by ending all watches. Its end leaves them alone.
    pub fn set(&self, fault: Fault) {
        let mut state = self.shared.state();
        state.fault = fault;
        state.requests.clear();
        if !matches!(fault, Fault::None | Fault::Hiding) {
            for watch in state.watches.drain(..) {
                let _ = watch.shutdown(Shutdown::Both);
            }
        }
        self.shared.changed.notify_all();
    }

    /// The requests for a resource, such as `services`, since the last [`Self::set`].
    pub fn requests(&self, resource: &str) -> Vec<Request> {
        let mut requests = self.shared.state().requests.clone();
        requests.retain(|request| {
            let path = request.path.split('?').next().unwrap_or_default();
            path.ends_with(&format!("/{resource}"))
        });
        requests
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set(Fault::Down);
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a sound state")
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let Some(request) = read_request(stream)? else {
            return refuse(stream, 405);
        };
        let (path, watch) = (&request.path, request.is_watch());
        let fault = self.admit(&request, stream)?;
        if let Some(event) = &request.event
            && !matches!(fault, Fault::Down | Fault::Throttling)
        {
            let headers = [("Content-Type", JSON)];
            return match self.api.send(&Method::POST, path, &headers, event) {
                Ok(_) => stream.write_all(OK),
                Err(_) => refuse(stream, 400),
            };
        }
        match fault {
            Fault::OnlyJson => {
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Type: {JSON}\r\n\r\n")?;
                io::copy(&mut self.api.stream(path, JSON), &mut stream).map(drop)
            }
            Fault::EndingWatches(ending) if watch => {
                stream.write_all(&[OK, &ending.bytes()].concat())
            }
            Fault::None | Fault::Stalling | Fault::Hiding | Fault::EndingWatches(_) => {
                self.forward(path, stream)
            }
            Fault::DroppingParameters => {
                let path = path.replace("&sendInitialEvents=true", "");
                self.forward(
                    &path.replace("&resourceVersionMatch=NotOlderThan", ""),
                    stream,
                )
            }
            Fault::CuttingLists if request.is_streaming_list() => {
                let events = initial_events(self.api.stream(path, PROTOBUF))?;
                stream.write_all(&[OK, &events[..events.len() / 2].concat()].concat())
            }
            Fault::Down => Ok(()),
            Fault::Throttling => refuse(stream, 429),
            Fault::CuttingLists | Fault::LosingPages if watch => refuse(stream, 410),
            Fault::CuttingLists => {
                let mut list = Vec::new();
                self.api.stream(path, PROTOBUF).read_to_end(&mut list)?;
                stream.write_all(&[OK, &list[..list.len() / 2]].concat())
            }
            Fault::LosingPages if request.parameter("continue").is_some() => refuse(stream, 410),
            Fault::LosingPages => {
                let limit = format!("limit={}", request.parameter("limit").unwrap_or_default());
                self.forward(&path.replace(&limit, "limit=1"), stream)
            }
            Fault::Lagging(cached) => {
                let Some(asked) = request.parameter("resourceVersion") else {
                    // Only an ordinary list can turn to etcd.
                    return match watch {
                        true => refuse(stream, 504),
                        false => self.forward(path, stream),
                    };
                };
                if asked.parse::<u64>().expect("a version") > cached {
                    // What a server says when its cache has not caught up within three seconds.
                    return refuse(stream, 504);
                }
                let exactly = if watch {
                    ""
                } else {
                    "&resourceVersionMatch=Exact"
                };
                let old = format!("resourceVersion={cached}{exactly}");
                self.forward(
                    &path.replace(&format!("resourceVersion={asked}"), &old),
                    stream,
                )
            }
        }
    }

    /// Notes a request, and says what is to happen to it.
    fn admit(&self, request: &Request, stream: &TcpStream) -> io::Result<Fault> {
        let mut state = self.state();
        state.requests.push(request.clone());
        let stalling = |state: &mut State| matches!(state.fault, Fault::Stalling | Fault::Hiding);
        let mut state = self
            .changed
            .wait_while(state, stalling)
            .expect("a sound state");
        if request.is_watch() && state.fault == Fault::None {
            state.watches.retain(is_open);
            state.watches.push(stream.try_clone()?);
        }
        Ok(state.fault)
    }

    fn forward(&self, path: &str, mut stream: &TcpStream) -> io::Result<()> {
        let mut body = self.api.stream(path, PROTOBUF);
        let copied = stream
            .write_all(OK)
            .and_then(|()| io::copy(&mut body, &mut stream));
        if self.state().fault == Fault::Hiding && path.contains("watch=") {
            // The copy in `watches` keeps it open.
            return Ok(());
        }
        stream.shutdown(Shutdown::Both).and(copied.map(drop))
    }
}

/// The frames of a streaming list, without the bookmark that ends them.
fn initial_events(mut body: impl Read) -> io::Result<Vec<Vec<u8>>> {
    let mut frames = Vec::new();
    loop {
        let mut length = [0; 4];
        body.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        body.read_exact(&mut frame)?;
        if !frame.starts_with(&field(1, b"ADDED")) {
            return Ok(frames);
        }
        frames.push([&length, &frame[..]].concat());
    }
}

fn is_open(stream: &TcpStream) -> bool {
    stream.peer_addr().is_ok()
}

/// `None` for anything but a GET, or the POST of an Event.
fn read_request(stream: &TcpStream) -> io::Result<Option<Request>> {
    let mut reader = BufReader::new(stream);
    // Closing with anything unread would reset the connection.
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let first = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let (path, event) = match first.split(' ').collect::<Vec<_>>()[..] {
        ["GET", path, _] => (path, None),
        ["POST", path, _] if path.ends_with("/events") => (path, Some(body)),
        _ => return Ok(None),
    };
    Ok(Some(Request {
        path: path.to_owned(),
        time: Instant::now(),
        event,
    }))
}

fn refuse(mut stream: &TcpStream, status: u16) -> io::Result<()> {
    let pause = match status {
        429 => format!("Retry-After: {}\r\n", Relay::RETRY_AFTER_SECONDS),
        _ => String::new(),
    };
    let head = format!("HTTP/1.1 {status} No\r\n{pause}Connection: close\r\n\r\n");
    stream.write_all(head.as_bytes())
}
