//! Tests of the whole, on the tiny checkpoints in `models/tiny`. Most drive the real binary over loopback.

mod accuracy;
mod api;
mod bad_requests;
mod cache;
mod cuda;
mod cuda_startup;
mod exactness;
mod hub;
mod startup;
mod support;
mod tools;
