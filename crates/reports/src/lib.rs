//! Describes what the cascade has learned and spent, and the stored runs, as text and as pages.
//!
//! Internal to reflexd. Its interface may change in any release.

mod calibration;
mod ledger;
mod runs;
mod shadow;

pub use calibration::CalibrationReport;
pub use ledger::ledger_summary;
pub use runs::{export_summary, run_body, run_report, run_table};
pub use shadow::shadow_summary;
