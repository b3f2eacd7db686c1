//! Cuts the bodies of lists and watches into objects, as their bytes arrive.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;

use super::{ListMeta, Status};

#[cfg(test)]
mod tests;

/// The largest object that is accepted. etcd stores at most 1.5 MiB by default.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;

const MAGIC: &[u8] = b"k8s\0";

/// After one from a list or a watch, the rest of the stream cannot be trusted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the body is not Kubernetes protobuf")]
    NotProtobuf,
    #[error("an object of {0} bytes is over the limit of {MAX_OBJECT_BYTES}")]
    TooLarge(usize),
    #[error("the object has too many fields: the limit is about 250,000")]
    TooManyFields,
    #[error("the body was cut short")]
    Truncated,
    #[error("unknown type of watch event {0:?}")]
    UnknownEvent(String),
    #[error(transparent)]
    Malformed(#[from] prost::DecodeError),
}

/// `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

/// Takes an object out of the envelope that a response or a watch event carries it in.
pub fn unwrap(mut body: Bytes) -> Result<Bytes, Error> {
    if !body.starts_with(MAGIC) {
        return Err(Error::NotProtobuf);
    }
    body.advance(MAGIC.len());
    Ok(Envelope::decode(body)?.raw)
}

/// Objects are still encoded, so that a bad one does not end the stream.
#[derive(Clone, Debug, PartialEq)]
pub enum WatchEvent {
    Added(Bytes),
    Modified(Bytes),
    Deleted(Bytes),
    Bookmark(Bytes),
    Error(Status),
}

#[derive(Message)]
struct Frame {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(message, required, tag = "2")]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = "1")]
    raw: Bytes,
}

/// Decodes a watch: frames that each begin with their length, in four big-endian bytes.
#[derive(Debug, Default)]
pub struct WatchDecoder {
    buffer: BytesMut,
}

impl WatchDecoder {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// Whether no part of an event is waiting for the rest.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The next event, or `None` until more bytes are pushed.
    pub fn next_event(&mut self) -> Result<Option<WatchEvent>, Error> {
        let Some(&length) = self.buffer.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        let Some(frame) = take(&mut self.buffer, size_of::<u32>(), length)? else {
            return Ok(None);
        };
        let frame = Frame::decode(frame)?;
        let object = unwrap(frame.object.raw)?;
        Ok(Some(match frame.r#type.as_str() {
            "ADDED" => WatchEvent::Added(object),
            "MODIFIED" => WatchEvent::Modified(object),
            "DELETED" => WatchEvent::Deleted(object),
            "BOOKMARK" => WatchEvent::Bookmark(object),
            "ERROR" => WatchEvent::Error(Status::decode(object)?),
            _ => return Err(Error::UnknownEvent(frame.r#type)),
        }))
    }

    /// Checks that the body did not end inside a frame.
    pub fn finish(self) -> Result<(), Error> {
        self.is_empty().then_some(()).ok_or(Error::Truncated)
    }
}

/// Decodes a list item by item, so that memory holds one item and never the page.
#[derive(Debug, Default)]
pub struct ListDecoder {
    buffer: BytesMut,
    position: Position,
    metadata: Option<ListMeta>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Position {
    #[default]
    Magic,
    Envelope,
    List {
        remaining: usize,
    },
}

impl ListDecoder {
    const ENVELOPE_RAW: usize = 2;
    const METADATA: usize = 1;
    const ITEMS: usize = 2;

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next item, still encoded, or `None` until more bytes are pushed.
    pub fn next_item(&mut self) -> Result<Option<Bytes>, Error> {
        if self.position == Position::Magic {
            match take(&mut self.buffer, 0, MAGIC.len())? {
                None => return Ok(None),
                Some(magic) if magic == MAGIC => self.position = Position::Envelope,
                Some(_) => return Err(Error::NotProtobuf),
            }
        }
        while let Some(field) = Field::peek(&self.buffer)? {
            if self.position == Position::Envelope && field.number == Self::ENVELOPE_RAW {
                self.buffer.advance(field.header);
                self.enter_list(field.length);
                continue;
            }
            let Some(value) = take(&mut self.buffer, field.header, field.length)? else {
                break;
            };
            let Position::List { remaining } = self.position else {
                continue;
            };
            let remaining = remaining.checked_sub(field.header + field.length);
            self.enter_list(remaining.ok_or(Error::NotProtobuf)?);
            match field.number {
                Self::METADATA => self.metadata = Some(ListMeta::decode(value)?),
                Self::ITEMS => return Ok(Some(value)),
                _ => {}
            }
        }
        Ok(None)
    }

    fn enter_list(&mut self, remaining: usize) {
        self.position = match remaining {
            0 => Position::Envelope,
            _ => Position::List { remaining },
        };
    }

    /// The list's metadata, if the whole list has arrived.
    pub fn finish(self) -> Result<ListMeta, Error> {
        let whole = self.position == Position::Envelope && self.buffer.is_empty();
        self.metadata.filter(|_| whole).ok_or(Error::Truncated)
    }
}

/// The header of a length-delimited field, the only kind in envelopes and lists.
struct Field {
    number: usize,
    header: usize,
    length: usize,
}

impl Field {
    fn peek(buffer: &[u8]) -> Result<Option<Self>, Error> {
        const LENGTH_DELIMITED: usize = 2;
        let mut rest = buffer;
        let Some(key) = varint(&mut rest)? else {
            return Ok(None);
        };
        if key & 7 != LENGTH_DELIMITED {
            return Err(Error::NotProtobuf);
        }
        Ok(varint(&mut rest)?.map(|length| Self {
            number: key >> 3,
            header: buffer.len() - rest.len(),
            length,
        }))
    }
}

fn varint(bytes: &mut &[u8]) -> Result<Option<usize>, Error> {
    const LONGEST: usize = 10;
    if bytes.len() < LONGEST && bytes.iter().all(|byte| byte & 0x80 != 0) {
        return Ok(None);
    }
    Ok(Some(prost::decode_length_delimiter(bytes)?))
}

/// Takes `length` bytes from behind a header. The limit is checked before they arrive.
fn take(buffer: &mut BytesMut, header: usize, length: usize) -> Result<Option<Bytes>, Error> {
    if length > MAX_OBJECT_BYTES {
        return Err(Error::TooLarge(length));
    }
    if buffer.len() < header + length {
        return Ok(None);
    }
    buffer.advance(header);
    Ok(Some(buffer.split_to(length).freeze()))
}
