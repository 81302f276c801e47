//! The three kinds of workload, with their files read and ready to run.

use reflexd_wire::decisions::LabelledRow;

use crate::client::Client;
use crate::costs::Prices;
use crate::raw::roofline::Roofline;
use crate::replay::task::Task;
use crate::report::findings::Findings;
use crate::{decisions, raw, replay};

pub struct Workload(Kind);

enum Kind {
    Raw(raw::Options, Option<Roofline>),
    Replay(replay::Options, Vec<Task>),
    Decisions(decisions::Options, Vec<LabelledRow>),
}

impl Workload {
    pub fn raw(options: raw::Options, roofline: Option<Roofline>) -> Self {
        Self(Kind::Raw(options, roofline))
    }

    pub fn replay(options: replay::Options) -> anyhow::Result<Self> {
        let tasks = options.load_tasks()?;
        Ok(Self(Kind::Replay(options, tasks)))
    }

    pub fn decisions(options: decisions::Options) -> anyhow::Result<Self> {
        let rows = options.load_rows()?;
        Ok(Self(Kind::Decisions(options, rows)))
    }

    /// `model` is the name that the user gave, if any.
    pub(crate) async fn run(
        &self,
        client: &Client,
        prices: Prices,
        model: Option<&str>,
    ) -> anyhow::Result<Findings> {
        match &self.0 {
            Kind::Raw(options, roofline) => {
                Ok(options.run(client, prices, roofline.as_ref()).await)
            }
            Kind::Replay(options, tasks) => Ok(options.run(client, prices, tasks).await),
            Kind::Decisions(options, rows) => options.run(client, prices, model, rows).await,
        }
    }
}
