//! What a drill found, as it is stored and shown.

mod advice;
pub mod file;
pub mod format;
mod html;
mod lanes;
mod rows;
mod text;
mod words;
