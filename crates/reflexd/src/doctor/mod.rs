//! `reflexd doctor`: whether the machine, a model and the upstreams can serve, and each
//! problem's cure.

mod machine;
mod model;
mod upstreams;

use std::io::{self, Write};

use reflexd_loader::{Device, ModelRole, OpenDevice};

use crate::settings::Settings;
use crate::wiring::access;

pub(crate) fn run(settings: Settings) -> anyhow::Result<()> {
    machine::report()?;
    let settings = settings.with_config_file()?;
    // These are the checks that `serve` makes before it loads a model.
    access(&settings)?;
    let options = settings.load_options();
    if let Some(name) = &settings.model {
        model::report(&options, name)?;
        for other in settings.named_models.iter().skip(1) {
            model::report(&other.options, &other.model)?;
        }
        if settings.judge_model() != name {
            line(
                "plan",
                "this leaves out --judge-model, which takes its memory first",
            )?;
        }
    } else if matches!(options.device, Device::Cuda(_)) {
        OpenDevice::new(&options, ModelRole::Served)?;
    }
    upstreams::report(&settings)
}

/// This avoids `println`, which panics when the reader has gone.
fn line(subject: &str, finding: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{subject:10} {finding}")
}
