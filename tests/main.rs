//! Tests of the whole, on the tiny checkpoints in `models/tiny`. Most drive the real binary over loopback.

mod accuracy;
mod api;
mod bad_requests;
mod cache;
mod cache_command;
mod calibrate;
mod convert;
mod cuda;
mod cuda_startup;
mod decisions;
mod disk_cache;
mod disk_faults;
mod escalation;
mod exactness;
mod faulty_upstream;
mod gguf;
mod hub;
mod learning;
mod ledger;
mod misses;
mod resuming;
mod startup;
mod support;
mod tables;
mod tools;
mod turns;
