//! `reflexd calibrate`: learns a question from a labelled file, so that a server starts warm.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use indicatif::ProgressBar;
use reflexd_cascade::{LabelledRow, Learner};
use reflexd_hub::{self as hub, Wanted};
use reflexd_loader::{Opened, Purpose, load};
use reflexd_reports::CalibrationReport;
use reflexd_user_files::labelled_rows::{self, Columns};

use crate::learning;
use crate::settings::{Settings, state_folder};

#[derive(Args)]
pub(crate) struct Arguments {
    /// JSON lines or CSV, with a state and its label in each row
    file: PathBuf,

    #[command(flatten)]
    columns: Columns,

    /// Where to write the curve [default: calibration.html in the state folder]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten, next_help_heading = "The server's settings")]
    settings: Settings,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments {
        file,
        columns,
        html,
        settings,
    } = arguments;
    let settings = settings.with_config_file()?;
    let rows = labelled_rows::read(&file, &columns)?;
    let (count, instructions) = (
        rows.len(),
        rows[0].inquiry.questions[0].instructions.clone(),
    );
    let folder = state_folder(settings.state_dir.clone())?;
    let learner = Learner::open(&folder)?
        .with_context(|| format!("a server is using {}; stop it first", folder.display()))?;

    let html = html.unwrap_or_else(|| folder.join("calibration.html"));
    let is_input = |path: PathBuf| {
        [Some(&file), columns.question.as_ref()]
            .into_iter()
            .flatten()
            .any(|input| input.canonicalize().is_ok_and(|input| input == path))
    };
    ensure!(
        !html.canonicalize().is_ok_and(is_input),
        "--html names one of the input files"
    );
    let has_folder =
        std::path::absolute(&html).is_ok_and(|html| html.parent().is_some_and(Path::is_dir));
    ensure!(
        has_folder && !html.is_dir(),
        "--html must name a file in a folder that exists: {}",
        html.display()
    );

    let rows = rows
        .into_iter()
        .map(|row| LabelledRow {
            inquiry: row.inquiry,
            label: row.label,
        })
        .collect();
    let learn = async {
        let (device, name) = (
            Opened::new(&settings.load_options())?,
            settings.judge_model(),
        );
        let purpose = if name == settings.model() {
            Purpose::Serving
        } else {
            Purpose::Judging
        };
        let judge = load(
            &settings.load_options(),
            device,
            name,
            &hub::locate(name, Wanted::Decoder).await?,
            purpose,
        )?;
        let learner = learner.with_models(learning::models(&settings, &judge, &judge, true).await?);
        let progress = ProgressBar::new(count as u64);
        let calibration = learner
            .calibrate(judge.model, rows, || progress.inc(1))
            .await;
        progress.finish_and_clear();
        calibration.map_err(|cause| anyhow!("cannot calibrate: {cause}"))
    };
    let calibration = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(learn)?;

    let report = CalibrationReport {
        instructions: &instructions,
        rows: count,
        calibration: &calibration,
    };
    print!("{}", report.text());
    std::fs::write(&html, report.page())
        .with_context(|| format!("the head is stored, but not its curve: {}", html.display()))?;
    println!(
        "The curve is in {}. A server with these settings will use this head.",
        html.display()
    );
    Ok(())
}
