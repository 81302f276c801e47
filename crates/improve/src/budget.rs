//! Keeps a search within its dollars. A run's cost is known only afterwards, so it is taken to be
//! that of the dearest so far.

use anyhow::Context;

pub(crate) struct Budget {
    limit_usd: f64,
    pub(crate) spent_usd: f64,
    pub(crate) rollouts: usize,
    rollouts_usd: f64,
    dearest_rollout_usd: f64,
    dearest_proposal_usd: f64,
}

impl Budget {
    pub(crate) fn new(limit_usd: f64) -> Self {
        Self {
            limit_usd,
            spent_usd: 0.0,
            rollouts: 0,
            rollouts_usd: 0.0,
            dearest_rollout_usd: 0.0,
            dearest_proposal_usd: 0.0,
        }
    }

    pub(crate) fn pay_for_rollout(&mut self, cost_usd: Option<f64>) -> anyhow::Result<()> {
        let usd = self.pay(cost_usd)?;
        self.rollouts += 1;
        self.rollouts_usd += usd;
        self.dearest_rollout_usd = self.dearest_rollout_usd.max(usd);
        Ok(())
    }

    pub(crate) fn pay_for_proposal(&mut self, cost_usd: Option<f64>) -> anyhow::Result<()> {
        let usd = self.pay(cost_usd)?;
        self.dearest_proposal_usd = self.dearest_proposal_usd.max(usd);
        Ok(())
    }

    fn pay(&mut self, cost_usd: Option<f64>) -> anyhow::Result<f64> {
        let problem = "an upstream without prices has answered, so no budget can be kept; \
                       give it prices in the server's config file";
        let usd = cost_usd.context(problem)?;
        self.spent_usd += usd;
        Ok(usd)
    }

    /// The first rollout runs alone, since nothing is known of the price until it ends.
    pub(crate) fn allows_another_beside(&self, under_way: usize) -> bool {
        let worst_case = (under_way + 1) as f64 * self.dearest_rollout_usd;
        let is_priced = self.rollouts > 0 || under_way == 0;
        is_priced && self.spent_usd + worst_case <= self.limit_usd
    }

    /// What the search is likely to have cost after a proposal and this many more rollouts. A
    /// playbook lengthens each prompt, so there is a quarter to spare.
    pub(crate) fn forecast(&self, rollouts: usize) -> f64 {
        let mean = self.rollouts_usd / self.rollouts.max(1) as f64;
        let expected = 1.25 * mean * rollouts as f64 + self.dearest_proposal_usd;
        self.spent_usd + expected
    }
}
