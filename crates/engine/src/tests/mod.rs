//! The engine under a fake executor, whose output changes if any page is stale, shared or miscopied.

mod behaviour;
mod fake;
mod property;
mod side_pools;
