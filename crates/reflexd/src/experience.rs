//! Builds the recall and the playbooks that the settings describe.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use reflexd_cascade::Upstream;
use reflexd_chat::LOCAL;
use reflexd_experience::{Playbooks, Recall, RecallOptions, Runs, TextEncoder};
use reflexd_loader::LoadedEncoder;
use reflexd_wire::RunNames;
use tracing::info;

use crate::models;
use crate::settings::Settings;

pub(crate) struct Experience {
    pub(crate) recall: Recall,
    pub(crate) playbooks: Playbooks,
    /// Without an upstream's name here, the local model is the curator.
    pub(crate) curator: Option<String>,
}

/// Holds the parts that need no model, so that a fault in them is found before a long download.
pub(crate) struct ExperienceBuilder {
    options: RecallOptions,
    curator: Option<String>,
}

impl ExperienceBuilder {
    pub(crate) fn new(settings: &Settings, upstreams: &[Upstream]) -> anyhow::Result<Self> {
        ensure!(
            settings.recall_task.is_empty() || settings.store_trajectories == Some(true),
            "--recall-task draws on stored runs, so it needs --store-trajectories"
        );
        for task in &settings.recall_task {
            if let Err(problem) = RunNames::check(task) {
                bail!("--recall-task {task:?} {problem}");
            }
        }

        let curator = settings.curator.clone().filter(|name| name != LOCAL);
        if let Some(name) = &curator {
            let writers = upstreams.iter().filter(|upstream| upstream.writes_text());
            let mut names = vec![LOCAL];
            names.extend(writers.map(Upstream::name));
            ensure!(
                names.contains(&name.as_str()),
                "--curator {name:?} is no upstream that writes text; it can be one of {names:?}"
            );
        }

        let barred = upstreams.iter().filter(|upstream| !upstream.may_teach());
        let barred_tiers: Vec<String> = barred.map(|each| each.name().to_owned()).collect();
        if let Some(name) = curator.as_ref().filter(|name| barred_tiers.contains(name)) {
            bail!(
                "--curator {name:?} has `learn = false`, but briefings are part of the prompts \
                 that exports train on; choose another curator"
            );
        }
        let options = RecallOptions {
            tasks: settings.recall_task.clone(),
            shares_local: settings.recall_shares_local == Some(true),
            barred_tiers,
            encoder: None,
        };
        Ok(Self { options, curator })
    }

    pub(crate) fn build(
        mut self,
        settings: &Settings,
        runs: Runs,
        encoder: Option<Arc<LoadedEncoder>>,
    ) -> anyhow::Result<Experience> {
        if let Some(loaded) = encoder {
            let dimensions = loaded.encoder.dimensions();
            let encoder = models::state_encoder(&settings.load_options(), loaded, false)?;
            let encode = encoder.encode;
            self.options.encoder = Some(TextEncoder {
                fingerprint: encoder.fingerprint,
                dimensions,
                encode: Box::new(move |text| Ok(encode(text)?.vector)),
            });
        }
        if self.options.shares_local {
            info!("recall may send upstream the text of requests for a local model");
        }
        let recall = Recall::new(runs.clone(), self.options).context("cannot recall runs")?;
        Ok(Experience {
            playbooks: Playbooks::new(runs, &recall),
            recall,
            curator: self.curator,
        })
    }
}
