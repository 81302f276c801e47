//! Where layers keep what they remember of a sequence: pages for the whole context, pages for a window, or a state.

use reflexd_compute::{Backend, ComputeError, Heads, PAGE_TOKENS, Porter};
use reflexd_step::{Capacity, SidePool, StepPlan};

use crate::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    pub pages: usize,
    /// The pages or slots of the side pool. Without any, layers with a window keep the whole context like the others.
    pub side: usize,
}

/// The memory that a model's cache takes on some back end.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCosts {
    /// In the layers that see the whole context.
    pub page_bytes: usize,
    /// Of a page or a slot of the side pool.
    pub side_bytes: usize,
    /// The widest. Present if the side pool is for windows.
    pub window: Option<usize>,
}

impl Config {
    /// The shapes of the layers with keys and values of their own: those that see the whole context, and the others.
    fn pooled_layers(&self) -> [Vec<Heads>; 2] {
        let (windowed, whole) = self
            .cached_layers()
            .into_iter()
            .partition(|heads| heads.window.is_some());
        [whole, windowed]
    }

    fn recurrent_layers(&self) -> usize {
        self.layers
            .iter()
            .filter(|layer| layer.attention.is_none())
            .count()
    }

    fn window(&self) -> Option<usize> {
        self.cached_layers()
            .iter()
            .filter_map(|heads| heads.window)
            .max()
    }

    pub fn cache_costs(&self, backend: &impl Backend) -> CacheCosts {
        let [page_bytes, window_bytes] = self
            .pooled_layers()
            .map(|layers| backend.page_bytes(&layers));
        let state_bytes = self.recurrence.map_or(0, |shape| {
            backend.state_bytes(shape) * self.recurrent_layers()
        });
        CacheCosts {
            page_bytes,
            side_bytes: window_bytes + state_bytes,
            window: self.window(),
        }
    }
}

pub(crate) struct Pools<B: Backend> {
    /// As in `pooled_layers`.
    pages: [Option<B::KvPool>; 2],
    states: Option<B::States>,
    pub(crate) capacity: Capacity,
}

impl<B: Backend> Pools<B> {
    pub(crate) fn new(
        backend: &mut B,
        config: &Config,
        size: CacheSize,
        step_tokens: usize,
    ) -> Result<Self, ComputeError> {
        let (CacheSize { pages, side }, [whole, windowed]) = (size, config.pooled_layers());
        let mut pool = |layers: &[Heads], pages| {
            (!layers.is_empty())
                .then(|| backend.kv_pool(layers, pages))
                .transpose()
        };
        let pools = [
            pool(&whole, pages)?,
            pool(&windowed, if side == 0 { pages } else { side })?,
        ];
        let states = config
            .recurrence
            .map(|shape| backend.states(shape, config.recurrent_layers(), side))
            .transpose()?;
        let side = match config.window() {
            Some(tokens) if side > 0 => SidePool::Window {
                tokens,
                pages: side,
            },
            _ if states.is_some() => SidePool::States { slots: side },
            _ => SidePool::None,
        };
        Ok(Self {
            pages: pools,
            states,
            capacity: Capacity {
                pages,
                page_tokens: PAGE_TOKENS,
                step_tokens,
                side,
            },
        })
    }

    pub(crate) fn pages(&mut self, heads: Heads) -> &mut B::KvPool {
        self.pages[usize::from(heads.window.is_some())]
            .as_mut()
            .expect("every kind of layer has a pool")
    }

    pub(crate) fn states(&mut self) -> &mut B::States {
        self.states
            .as_mut()
            .expect("every kind of layer has a pool")
    }

    /// For the main pool, and for the side pool. Either may have no bytes.
    pub(crate) fn porters(&self, backend: &B) -> Result<[Box<dyn Porter>; 2], ComputeError> {
        let (mut main, mut side) = (Vec::new(), Vec::new());
        for (index, pool) in self.pages.iter().enumerate() {
            let is_beside = index > 0 && self.capacity.side != SidePool::None;
            let porter = pool
                .as_ref()
                .map(|pool| backend.page_porter(pool))
                .transpose()?;
            if is_beside { &mut side } else { &mut main }.extend(porter);
        }
        side.extend(
            self.states
                .as_ref()
                .map(|states| backend.state_porter(states))
                .transpose()?,
        );
        Ok([Box::new(main), Box::new(side)])
    }

    pub(crate) fn make_copies(&mut self, backend: &mut B, plan: &StepPlan<'_>) {
        let window_copies = if self.capacity.side == SidePool::None {
            plan.copies
        } else {
            plan.window_copies
        };
        for (pool, copies) in self.pages.iter_mut().zip([plan.copies, window_copies]) {
            let Some(pool) = pool else { continue };
            copies
                .iter()
                .for_each(|copy| backend.copy_page(pool, copy.from.0, copy.to.0));
        }
    }
}
