//! Every CUDA kernel against the reference, in both of the emulator's thread orders or on a real
//! GPU.
//!
//! On a real GPU run them one at a time: ending one back end can spoil a capture that another has
//! under way.

mod adapters;
mod attention;
mod delta_net;
mod draft_checks;
#[path = "../../../../tests/support/emulator.rs"]
mod driver;
mod elementwise;
mod experts;
mod faults;
mod fusion;
mod host_experts;
mod host_rows;
mod index;
mod loading;
mod products;
mod refusals;
mod rig;
mod routing;
mod row_moves;
mod sampling;
mod streams;
#[path = "../../../compute/tests/support/mod.rs"]
mod support;
mod tuning;
