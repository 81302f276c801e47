//! `reflexd calibrate`: learns a question from a labelled file, so that a server starts warm.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use indicatif::ProgressBar;
use reflexd_cascade::{Calibration, Learner};
use reflexd_reports::CalibrationReport;
use reflexd_user_files::labelled_rows::{self, Columns};
use reflexd_wire::decisions::LabelledRow;

use crate::report_file::{check_can_be_file, check_not_input};
use crate::settings::{Settings, state_folder};
use crate::{models, runtime};

#[derive(Args)]
pub(crate) struct Arguments {
    /// JSON lines or CSV, with a state and its label in each row
    file: PathBuf,

    #[command(flatten)]
    columns: Columns,

    /// Where to write the report [default: calibration.html in the state folder]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten, next_help_heading = "The server's settings")]
    settings: Settings,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let settings = arguments.settings.with_config_file()?;
    let rows = labelled_rows::read(&arguments.file, &arguments.columns)?;
    let row_count = rows.len();
    let instructions = rows[0].request.questions[0].instructions.clone();

    let folder = state_folder(settings.state_dir.clone())?;
    let learner = Learner::open(&folder)?
        .with_context(|| format!("a server is using {}; stop it first", folder.display()))?;
    let html = arguments
        .html
        .unwrap_or_else(|| folder.join("calibration.html"));
    check_not_input(&html, &arguments.file)?;
    if let Some(question) = &arguments.columns.question {
        check_not_input(&html, question)?;
    }
    check_can_be_file(&html)?;

    let calibration = runtime::single_threaded()?.block_on(calibrate(&settings, learner, rows))?;

    let file_name = arguments.file.file_name().unwrap_or_default();
    let report = CalibrationReport {
        file_name: &file_name.to_string_lossy(),
        time: &format!("{:.0}", jiff::Timestamp::now()),
        instructions: &instructions,
        rows: row_count,
        calibration: &calibration,
    };
    print!("{}", report.text());
    std::fs::write(&html, report.page())
        .with_context(|| format!("the head is stored, but not its report: {}", html.display()))?;
    println!(
        "The report is in {}. A server with these settings will use this head.",
        html.display()
    );
    Ok(())
}

async fn calibrate(
    settings: &Settings,
    learner: Learner,
    rows: Vec<LabelledRow>,
) -> anyhow::Result<Calibration> {
    let judge = models::load_one(settings, settings.judge_model()).await?;
    // The file's labels are the teacher.
    let learning = models::Learning::FromTeacher;
    let encoder = models::encoder(settings, learning).await?;
    let models = models::for_learner(settings, &judge, &judge, encoder, learning)?;
    let learner = learner.with_models(models);

    let progress = ProgressBar::new(rows.len() as u64);
    let calibration = learner
        .calibrate(judge.model, rows, || progress.inc(1))
        .await;
    progress.finish_and_clear();
    calibration.map_err(|cause| anyhow!("cannot calibrate: {cause}"))
}
