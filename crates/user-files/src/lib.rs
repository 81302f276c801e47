//! Reads the files that users save: plain text, labelled rows and requests.
//!
//! Internal to reflexd. Its interface may change in any release.

pub mod labelled_rows;
pub mod saved_requests;
pub mod text_file;
