//! Moves named tensors onto a back end, fusing and quantizing them on the way.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use reflexd_checkpoint::{Dequantized, Stacked, Tensor, Tensors};
use reflexd_compute::{Backend, Heads, MatrixSource, Part, WeightFormat};

use crate::adapters::{FusedPart, Origin};
use crate::config::Config;
use crate::error::LoadError;
use crate::quantization::{Quantization, Tolerance};
use crate::spec::{MatrixSpec, Spec};
use crate::stage::Stage;
use crate::tables::{TableId, TableSource};

/// A place in the checkpoint's tree of modules. Names are relative to that place.
pub(crate) struct Loader<'a, B> {
    pub(crate) backend: &'a mut B,
    pub(crate) config: Config,
    /// llama.cpp's converter rewrites some tensors, which their families must allow for.
    pub(crate) is_gguf: bool,
    pub(crate) quantization: Quantization,
    pub(crate) stage: Stage,
    pub(crate) tensors: &'a mut Tensors,
    pub(crate) spec: &'a mut Spec,
    /// The tensors that nothing has asked for so far.
    pub(crate) unused: &'a RefCell<BTreeSet<String>>,
    /// Empty at the root, and otherwise ends in a dot.
    pub(crate) prefix: String,
}

/// A linear layer that is still in its file.
#[derive(Clone)]
pub(crate) struct Projection {
    pub(crate) weight: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) tolerance: Tolerance,
    pub(crate) origin: Origin,
}

impl Projection {
    /// Keeps these outputs of each head, in this order.
    pub(crate) fn select_in_heads(&self, head_size: usize, outputs: &[usize]) -> Self {
        let mut rows = Vec::new();
        for head_start in (0..self.weight.shape[0]).step_by(head_size) {
            rows.extend(outputs.iter().map(|output| head_start + output));
        }
        let select = |tensor: &Tensor| tensor.select(rows.iter().copied());
        Self {
            weight: select(&self.weight),
            bias: self.bias.as_ref().map(select),
            tolerance: self.tolerance,
            origin: self.origin.select(&rows),
        }
    }

    /// Does what `select_in_heads` does, where that undoes a converter's order of the outputs.
    pub(crate) fn restore_order(&self, head_size: usize, outputs: &[usize]) -> Self {
        Self {
            origin: self.origin.clone(),
            ..self.select_in_heads(head_size, outputs)
        }
    }

    /// Says that a converter has stored the outputs of `transformers` in this order.
    pub(crate) fn stored_in_order(self, outputs: &[usize]) -> Self {
        Self {
            origin: self.origin.select(outputs),
            ..self
        }
    }

    /// Keeps it from being rounded to fewer than eight bits.
    pub(crate) fn sensitive(self) -> Self {
        Self {
            tolerance: Tolerance::EightBits,
            ..self
        }
    }

    /// Keeps it from being quantized.
    pub(crate) fn exact(self) -> Self {
        Self {
            tolerance: Tolerance::Exact,
            ..self
        }
    }
}

impl<B: Backend> Loader<'_, B> {
    /// A loader for one of the modules here.
    pub(crate) fn at(&mut self, module: impl Display) -> Loader<'_, B> {
        let prefix = format!("{}{module}.", self.prefix);
        Loader {
            prefix,
            ..self.root()
        }
    }

    pub(crate) fn root(&mut self) -> Loader<'_, B> {
        Loader {
            backend: self.backend,
            config: self.config,
            is_gguf: self.is_gguf,
            quantization: self.quantization,
            stage: self.stage,
            tensors: self.tensors,
            spec: self.spec,
            unused: self.unused,
            prefix: String::new(),
        }
    }

    /// Calls `load` at each of `layers.0`, `layers.1` and so on that is in the stage, with the
    /// layer's number.
    pub(crate) fn layers<T>(
        &mut self,
        mut load: impl FnMut(Loader<B>, usize) -> Result<T, LoadError>,
    ) -> Result<Vec<T>, LoadError> {
        let mut layers = Vec::new();
        self.spec.mark();
        for index in self.stage.layers() {
            layers.push(load(self.at(format!("layers.{index}")), index)?);
            self.spec.mark();
        }
        Ok(layers)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.tensors.contains(&self.full_name(name))
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, LoadError> {
        let name = self.full_name(name);
        self.unused.borrow_mut().remove(&name);
        Ok(self.tensors.get(&name, shape)?)
    }

    /// Says that a module is not needed, if the checkpoint has it.
    pub(crate) fn ignore(&self, module: &str) {
        let prefix = self.full_name(&format!("{module}."));
        self.unused
            .borrow_mut()
            .retain(|name| !name.starts_with(&prefix));
    }

    /// Reads a small tensor to the host.
    pub(crate) fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        Ok(self.tensor(name, shape)?.values()?)
    }

    /// A module's `weight`, and its `bias` if it has one.
    pub(crate) fn projection(
        &self,
        module: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Projection, LoadError> {
        let bias_name = format!("{module}.bias");
        let bias = if self.contains(&bias_name) {
            Some(self.tensor(&bias_name, &[outputs])?)
        } else {
            None
        };
        let full_name = self.full_name(module);
        let fused = self.spec.fused_parts.get(&full_name).cloned();
        Ok(Projection {
            origin: Origin::new(full_name, outputs, fused),
            weight: self.tensor(&format!("{module}.weight"), &[outputs, inputs])?,
            bias,
            tolerance: Tolerance::FourBits,
        })
    }

    /// If the file has a fused `qkv_proj`, makes it look like `q_proj`, `k_proj` and `v_proj`.
    pub(crate) fn unfuse_qkv(&mut self, heads: Heads) -> Result<(), LoadError> {
        let parts = [
            ("q_proj", heads.query_width()),
            ("k_proj", heads.kv_width()),
            ("v_proj", heads.kv_width()),
        ];
        self.unfuse("qkv_proj", self.config.hidden_size, &parts)
    }

    /// If the file has several projections of one input in the module `fused`, makes them look like
    /// separate modules. Each part comes with its number of outputs.
    pub(crate) fn unfuse(
        &mut self,
        fused: &str,
        inputs: usize,
        parts: &[(&str, usize)],
    ) -> Result<(), LoadError> {
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let mut first_output = 0;
        for &(part, rows) in parts {
            let place = FusedPart {
                module: self.full_name(fused),
                module_outputs: outputs,
                first_output,
            };
            self.spec.fused_parts.insert(self.full_name(part), place);
            first_output += rows;
        }

        for (kind, columns) in [("weight", inputs), ("bias", 1)] {
            let name = format!("{fused}.{kind}");
            if !self.contains(&name) {
                continue;
            }
            let whole = self.tensor(&name, &[outputs, columns])?;
            let mut first = 0;
            for &(part, rows) in parts {
                let name = self.full_name(&format!("{part}.{kind}"));
                self.tensors.insert(name, whole.rows(first..first + rows));
                first += rows;
            }
        }
        Ok(())
    }

    /// Registers a module's `weight` as a table with a row for each token of the vocabulary. Where
    /// tables are kept is decided later.
    pub(crate) fn table(&mut self, module: &str, width: usize) -> Result<TableId, LoadError> {
        let tensor = self.tensor(
            &format!("{module}.weight"),
            &[self.config.vocab_size, width],
        )?;
        Ok(self.add_table(TableSource::new(vec![tensor], None)))
    }

    pub(crate) fn add_table(&mut self, source: TableSource) -> TableId {
        self.spec.widened += usize::from(source.shards[0].is_widened());
        self.spec.tables.push(source);
        TableId(self.spec.tables.len() - 1)
    }

    /// Counts a matrix among the model's weights, and returns the format to keep it in.
    pub(crate) fn register(&mut self, tensor: &Tensor, tolerance: Tolerance) -> WeightFormat {
        self.spec.widened += usize::from(tensor.is_widened());
        self.spec.matrices.push(MatrixSpec {
            in_file: tensor.format,
            tolerance,
            weights: tensor.padded_size(),
            active_weights: tensor.size(),
            is_of_experts: false,
        });
        self.quantization.format(tensor.format, tolerance)
    }

    /// Puts registered matrices on the back end, one below the other.
    pub(crate) fn upload(
        &mut self,
        parts: &[(WeightFormat, Stacked)],
    ) -> Result<B::Matrix, LoadError> {
        Ok(self.backend.load_parts(&Sources::new(parts).parts())?)
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// Matrices in their files, each with the format that it is to be kept in.
pub(crate) struct Sources<'a>(Vec<(WeightFormat, Dequantized<'a>)>);

impl<'a> Sources<'a> {
    pub(crate) fn new(parts: &'a [(WeightFormat, Stacked)]) -> Self {
        let with_floats =
            |(format, stacked): &'a (WeightFormat, Stacked)| (*format, Dequantized(stacked));
        Self(parts.iter().map(with_floats).collect())
    }

    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = Vec::new();
        for &(format, ref floats) in &self.0 {
            let stacked = floats.0;
            // A back end takes the blocks that it is given to be those of the format.
            let has_other_blocks = |it: &Tensor| it.format.is_quantized() && it.format != format;
            let source: &dyn MatrixSource = if stacked.0.iter().any(has_other_blocks) {
                floats
            } else {
                stacked
            };
            parts.push(Part { source, format });
        }
        parts
    }
}
