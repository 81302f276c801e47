//! Runs each operation of any back end from matrices on the host, so that back ends can be
//! compared. The CUDA crate's kernel tests use this too.

pub(crate) mod adapters;
pub(crate) mod attention;
pub(crate) mod delta_net;
pub(crate) mod experts;
pub(crate) mod host_rows;
pub(crate) mod index;
pub(crate) mod matrix;
pub(crate) mod operations;
pub(crate) mod quantized;
pub(crate) mod ragged;
pub(crate) mod streams;
