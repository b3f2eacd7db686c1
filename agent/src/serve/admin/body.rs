//! The forms that a response takes.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future};
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde::Serialize;

use super::unsent::Answer;
use crate::serve::http::respond;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

pub fn json(status: StatusCode, value: &impl Serialize) -> Response<String> {
    respond(status, "application/json", line(value))
}

/// Its length tells the client if it was cut short.
pub fn large_json(answer: Answer) -> Response<Body> {
    let length = answer.length();
    let body = streamed(answer.into_chunks());
    let mut response = respond(StatusCode::OK, "application/json", body);
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response
}

/// The stream is pulled by the connection, so a reader that stalls holds only one item.
pub fn json_lines<T: Serialize>(
    portions: impl Stream<Item = Vec<T>> + Send + 'static,
) -> Response<Body> {
    let texts = portions.map(|lines| lines.iter().map(line).collect::<String>());
    let texts = texts.filter(|text| future::ready(!text.is_empty()));
    let body = streamed(texts.map(Bytes::from));
    respond(StatusCode::OK, "application/x-ndjson", body)
}

fn streamed(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the API's types are plain data") + "\n"
}
