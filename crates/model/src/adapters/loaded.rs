//! The adapters that a back end holds. Each is loaded when a step first needs it, so they outlive
//! a model that is unloaded, and more can be served than fit its device at once.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use reflexd_compute::{AdaptedRows, ComputeError, LayerChanges};
use reflexd_step::{Adapter, StepError};

use super::lora::Lora;
use super::placement::LinearSpec;

type Digest = [u8; 32];

struct Loaded<Weights> {
    /// This is gone once the adapter has been unloaded and its last request has ended.
    source: Weak<dyn Any + Send + Sync>,
    weights: Weights,
    /// Whether it changes each linear layer.
    changes: Vec<bool>,
}

pub(crate) struct LoadedAdapters<Weights> {
    by_digest: HashMap<Digest, Loaded<Weights>>,
    /// The rows of the current batch that take an adapter.
    in_batch: Vec<(Range<usize>, Digest)>,
}

/// What the linear layers of one step need to know.
pub(crate) struct StepAdapters<'a, Weights> {
    pub(crate) rows: Vec<AdaptedRows<'a, Weights>>,
    changes: Vec<&'a [bool]>,
}

impl<Weights> Default for StepAdapters<'_, Weights> {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            changes: Vec::new(),
        }
    }
}

impl<Weights> StepAdapters<'_, Weights> {
    pub(crate) fn change(&self, layer: usize) -> bool {
        self.changes.iter().any(|changes| changes[layer])
    }
}

impl<Weights> LoadedAdapters<Weights> {
    pub(crate) fn new() -> Self {
        Self {
            by_digest: HashMap::new(),
            in_batch: Vec::new(),
        }
    }

    /// Takes each span's number of rows and its adapter, and loads those that are missing. Returns,
    /// for each span, why its adapter could not be loaded.
    pub(crate) fn begin_step(
        &mut self,
        spans: &[(usize, Option<&Adapter>)],
        linears: &[LinearSpec],
        mut upload: impl FnMut(LayerChanges) -> Result<Weights, ComputeError>,
    ) -> Vec<Option<StepError>> {
        self.by_digest
            .retain(|_, loaded| loaded.source.strong_count() > 0);
        self.in_batch.clear();

        let mut errors = Vec::new();
        let mut rows = 0..0;
        for &(count, adapter) in spans {
            rows = rows.end..rows.end + count;
            let Some(adapter) = adapter else {
                errors.push(None);
                continue;
            };
            let mut loaded = self.load(adapter, linears, &mut upload);
            if let Err(ComputeError::OutOfDeviceMemory { .. }) = loaded {
                self.drop_idle(spans);
                loaded = self.load(adapter, linears, &mut upload);
            }
            if loaded.is_ok() {
                self.add_rows(rows.clone(), adapter.digest);
            }
            errors.push(loaded.err().map(explain));
        }
        errors
    }

    /// The batch that follows has other rows, for layers that no adapter changes.
    pub(crate) fn end_batch(&mut self) {
        self.in_batch.clear();
    }

    pub(crate) fn for_step(&self) -> StepAdapters<'_, Weights> {
        let mut adapters = StepAdapters::default();
        for (rows, digest) in &self.in_batch {
            let loaded = &self.by_digest[digest];
            adapters.changes.push(&loaded.changes);
            adapters.rows.push(AdaptedRows {
                rows: rows.clone(),
                adapter: &loaded.weights,
            });
        }
        adapters
    }

    fn add_rows(&mut self, rows: Range<usize>, digest: Digest) {
        match self.in_batch.last_mut() {
            Some((earlier, theirs)) if *theirs == digest && earlier.end == rows.start => {
                earlier.end = rows.end;
            }
            _ => self.in_batch.push((rows, digest)),
        }
    }

    fn drop_idle(&mut self, spans: &[(usize, Option<&Adapter>)]) {
        let needed = spans.iter().filter_map(|&(_, adapter)| adapter);
        self.by_digest
            .retain(|digest, _| needed.clone().any(|adapter| adapter.digest == *digest));
    }

    fn load(
        &mut self,
        adapter: &Adapter,
        linears: &[LinearSpec],
        upload: impl FnOnce(LayerChanges) -> Result<Weights, ComputeError>,
    ) -> Result<(), ComputeError> {
        if self.by_digest.contains_key(&adapter.digest) {
            return Ok(());
        }
        let lora: &Lora = adapter.weights.downcast_ref().expect("`open` has made it");
        let changes: Vec<_> = linears.iter().map(|linear| linear.change(lora)).collect();
        let loaded = Loaded {
            source: Arc::downgrade(&adapter.weights),
            changes: changes.iter().map(Option::is_some).collect(),
            weights: upload(changes)?,
        };
        self.by_digest.insert(adapter.digest, loaded);
        Ok(())
    }
}

fn explain(error: ComputeError) -> StepError {
    let cure = match error {
        ComputeError::OutOfDeviceMemory { .. } => "; a lower --kv-memory leaves adapters more",
        _ => "",
    };
    StepError(format!("the adapter could not be loaded ({error}){cure}"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::rc::Rc;

    use super::*;

    fn adapter(number: u8) -> Adapter {
        Adapter {
            digest: [number; 32],
            weights: Arc::new(Lora(BTreeMap::new())),
        }
    }

    /// Runs a step on a device with room for two adapters, each of which holds a clone of `device`.
    /// Returns the rows that take an adapter, and which spans have failed.
    fn step(
        loaded: &mut LoadedAdapters<Rc<()>>,
        device: &Rc<()>,
        adapters: &[Option<&Adapter>],
    ) -> (Vec<Range<usize>>, Vec<bool>) {
        let spans: Vec<_> = adapters.iter().map(|&adapter| (2, adapter)).collect();
        let errors = loaded.begin_step(&spans, &[], |_| match Rc::strong_count(device) {
            ..=2 => Ok(Rc::clone(device)),
            _ => Err(ComputeError::OutOfDeviceMemory { bytes: 1, free: 0 }),
        });
        let rows = loaded.for_step().rows.into_iter().map(|it| it.rows);
        (rows.collect(), errors.iter().map(Option::is_some).collect())
    }

    #[test]
    fn idle_adapters_make_room_and_one_too_many_fails_alone() {
        let device = Rc::new(());
        let mut loaded = LoadedAdapters::new();
        let all = [1, 2, 3].map(adapter);
        let [a, b, c] = all.each_ref().map(Some);

        let (rows, failed) = step(&mut loaded, &device, &[a, a, None, a, b]);
        assert_eq!((rows, failed), (vec![0..4, 6..8, 8..10], vec![false; 5]));
        let (rows, failed) = step(&mut loaded, &device, &[c, b]);
        assert_eq!((rows, failed), (vec![0..2, 2..4], vec![false; 2]));
        let (rows, failed) = step(&mut loaded, &device, &[a, b, c]);
        assert_eq!((rows, failed), (vec![2..4, 4..6], vec![true, false, false]));

        drop(all);
        step(&mut loaded, &device, &[None]);
        assert_eq!(Rc::strong_count(&device), 1);
    }
}
