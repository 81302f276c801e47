//! A model's folder or GGUF file, matched with its family and checked, but not yet loaded.

mod description;
mod mtp;

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use reflexd_checkpoint::gguf::{Gguf, Metadata};
use reflexd_checkpoint::kev::Kev;
use reflexd_checkpoint::{
    Fields, FileError, GenerationDefaults, Scheme, Tensor, Tensors, TrainedJudge, files,
};
use reflexd_compute::{Backend, Heads};
use reflexd_step::Adapter;
use serde_json::{Map, Value};

use self::description::Description;
use crate::adapters;
use crate::config::Config;
use crate::decoder::Decoder;
use crate::dry_run::{self, DryRun};
use crate::error::LoadError;
use crate::footprint::Footprint;
use crate::kv_cache::CacheCosts;
use crate::quantization::Quantization;
use crate::registry;
use crate::spec::Spec;
use crate::stage::Stage;
use crate::step::WorkspaceShapes;
use crate::tables::TableSource;
use crate::weight_loader::Loader;

const OUTPUT_EMBEDDINGS: &str = "lm_head.weight";

pub struct Checkpoint {
    /// The folder or file with the configuration and the tokenizer. For an adapter it is the base.
    pub path: PathBuf,
    pub model_type: String,
    pub config: Config,
    pub generation: GenerationDefaults,
    /// A GGUF file's metadata, which describes its tokenizer.
    pub metadata: Option<Metadata>,
    pub tensors: Tensors,
    /// This is present if the model was trained to judge, and so writes no text.
    pub judge: Option<TrainedJudge>,
    pub(crate) spec: Spec,
    pub(crate) workspace: WorkspaceShapes,
    /// The buffers of a short step. This is present if the MTP head is to be loaded.
    pub(crate) short_workspace: Option<WorkspaceShapes>,
    /// The tensors of a GGUF file's MTP head, which are not among `tensors` until it is wanted.
    mtp_tensors: Vec<(String, Tensor)>,
    fields: Fields,
    is_gguf: bool,
    /// The files of a judge's head and adapter.
    further_sources: Vec<PathBuf>,
    /// When each of the sources had last changed, as it was opened.
    change_times: Vec<(i64, i64)>,
}

impl Checkpoint {
    /// Refuses a folder whose `config.json` cannot be served, before its weights are downloaded.
    pub fn check_config(folder: &Path) -> Result<(), FileError> {
        if Kev::is_in(folder) {
            describe_backbone(folder)?;
        } else {
            describe_folder(folder)?;
        }
        Scheme::of_folder(folder).map(drop)
    }

    pub fn open(path: &Path) -> Result<Self, LoadError> {
        if path.is_file() {
            Self::open_gguf(path)
        } else if Kev::is_in(path) {
            Self::open_kev(path)
        } else {
            let description = describe_folder(path)?;
            let generation = GenerationDefaults::read(path)?;
            Self::unchecked(path, &description, Tensors::open(path)?, generation)
                .check(&description)
        }
    }

    fn open_gguf(path: &Path) -> Result<Self, LoadError> {
        let mut file = Gguf::open(path)?;
        let judge = file.take_judge()?;
        let description =
            Description::from_gguf(&file).map_err(|problem| FileError::new(path, problem))?;
        let tensors = file.tensors(&description.family.gguf_tensors)?;
        let generation = file.generation()?;
        let checkpoint = Self {
            judge,
            is_gguf: true,
            mtp_tensors: file.mtp_tensors(&description.family.gguf_tensors),
            metadata: Some(file.metadata),
            ..Self::unchecked(path, &description, tensors, generation)
        };
        checkpoint.check(&description)
    }

    fn open_kev(folder: &Path) -> Result<Self, LoadError> {
        let kev = Kev::open(folder)?;
        let base = kev.require_base()?;
        let description = describe_backbone(&base)?;
        let generation = GenerationDefaults::read(&base)?;
        let tensors = kev.tensors(&base)?;
        let checkpoint = Self {
            further_sources: kev.further_sources(),
            judge: Some(kev.judge),
            ..Self::unchecked(&base, &description, tensors, generation)
        };
        checkpoint.check(&description)
    }

    fn unchecked(
        path: &Path,
        description: &Description,
        tensors: Tensors,
        generation: GenerationDefaults,
    ) -> Self {
        Self {
            path: path.to_owned(),
            model_type: description.model_type.clone(),
            config: description.config,
            generation,
            is_gguf: false,
            metadata: None,
            tensors,
            judge: None,
            spec: Spec::default(),
            workspace: WorkspaceShapes::default(),
            short_workspace: None,
            mtp_tensors: Vec::new(),
            fields: description.fields.clone(),
            further_sources: Vec::new(),
            change_times: Vec::new(),
        }
    }

    /// Checks the tensors against the family, and finds what it will need.
    fn check(mut self, description: &Description) -> Result<Self, LoadError> {
        self.check_layer_count()?;
        self.fit_pointer_head()?;
        self.tie_embeddings(description.family.input_embeddings)?;
        self.change_times = self.change_times();

        let (decoder, spec) = self.load_decoder(&mut DryRun, Quantization::None, self.whole())?;
        self.workspace = dry_run::workspace_shapes(&*decoder, &spec)?;
        self.spec = spec;
        Ok(self)
    }

    /// A pointer head reads hidden states and no logits. So the input embeddings stand in for the
    /// output ones, which then need not be in the files or in memory.
    fn fit_pointer_head(&mut self) -> Result<(), FileError> {
        let Some(head) = self
            .judge
            .as_ref()
            .and_then(|judge| judge.pointer_head.as_ref())
        else {
            return Ok(());
        };
        let inputs = head.hidden_size();
        let hidden_size = self.config.hidden_size;
        if inputs != hidden_size {
            let problem =
                format!("its hidden size is {hidden_size}, but the pointer head takes {inputs}");
            return Err(FileError::new(&self.config_path(), problem));
        }
        self.config.tie_word_embeddings = true;
        self.tensors.remove(OUTPUT_EMBEDDINGS);
        Ok(())
    }

    fn check_layer_count(&self) -> Result<(), FileError> {
        let layers = self.config.num_hidden_layers;
        let next_layer = format!("model.layers.{layers}.");
        if self
            .tensors
            .iter()
            .any(|(name, _)| name.starts_with(&next_layer))
        {
            let problem =
                format!("the weights have more layers than its `num_hidden_layers`, {layers}");
            return Err(FileError::new(&self.config_path(), problem));
        }
        Ok(())
    }

    /// Some fine-tunes train their own output embeddings and leave the flag set. As in
    /// `transformers`, the weights win.
    fn tie_embeddings(&mut self, input_embeddings: &str) -> Result<(), FileError> {
        if !self.config.tie_word_embeddings {
            return Ok(());
        }
        let shape = [self.config.vocab_size, self.config.hidden_size];
        if self
            .tensors
            .differ(input_embeddings, OUTPUT_EMBEDDINGS, shape)?
        {
            self.config.tie_word_embeddings = false;
        } else {
            self.tensors.remove(OUTPUT_EMBEDDINGS);
        }
        Ok(())
    }

    /// The spec is the same on every back end.
    pub(crate) fn load_decoder<B: Backend>(
        &self,
        backend: &mut B,
        quantization: Quantization,
        stage: Stage,
    ) -> Result<(Box<dyn Decoder<B>>, Spec), LoadError> {
        let family = registry::find(&self.model_type).expect("it was found at opening");
        let mut spec = Spec {
            has_mtp_head: self.short_workspace.is_some(),
            ..Spec::default()
        };
        let names = self.tensors.iter().map(|(name, _)| name.to_owned());
        let unused = RefCell::new(names.collect());
        let mut loader = Loader {
            backend,
            config: self.config,
            is_gguf: self.is_gguf,
            quantization,
            stage,
            tensors: &mut self.tensors.clone(),
            spec: &mut spec,
            unused: &unused,
            prefix: String::new(),
        };
        let mut decoder = (family.load)(&self.fields, loader.at("model"))?;
        if loader.spec.has_mtp_head && stage.is_last() {
            mtp::load_head(&mut *decoder, loader);
        }
        spec.unused_tensors = unused.into_inner().into_iter().collect();
        // Old checkpoints store RoPE's frequencies, which follow from the configuration.
        spec.unused_tensors
            .retain(|name| !name.ends_with("inv_freq") && !mtp::is_of_head(name));
        Ok((decoder, spec))
    }

    /// Reads the LoRA adapter in PEFT's folder, for requests to this model.
    pub fn open_adapter(&self, folder: &Path) -> Result<Adapter, FileError> {
        adapters::open(folder, &self.spec)
    }

    /// The file that has the configuration.
    pub fn config_path(&self) -> PathBuf {
        if self.is_gguf {
            self.path.clone()
        } else {
            self.path.join(files::CONFIG)
        }
    }

    /// The files that decide what the model computes. Those with weights are the very ones that it
    /// is loaded from.
    pub fn sources(&self) -> Result<Vec<File>, FileError> {
        let shards = self.tensors.shards();
        let config = self.config_path();
        let mut files = Vec::new();
        if !shards.contains_key(&*config) {
            files.push(File::open(&config).map_err(|error| FileError::new(&config, error))?);
        }
        for (path, file) in shards {
            files.push(
                file.try_clone()
                    .map_err(|error| FileError::new(path, error))?,
            );
        }
        for path in &self.further_sources {
            files.push(File::open(path).map_err(|error| FileError::new(path, error))?);
        }
        Ok(files)
    }

    /// Whether the sources may no longer be what was read from them.
    pub fn has_changed(&self) -> bool {
        self.change_times() != self.change_times
    }

    fn change_times(&self) -> Vec<(i64, i64)> {
        self.sources()
            .unwrap_or_default()
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|status| (status.ctime(), status.ctime_nsec()))
            .collect()
    }

    /// Tensors that the family does not read. They may mean that it computes another model than the
    /// one that was trained.
    pub fn unused_tensors(&self) -> &[String] {
        &self.spec.unused_tensors
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors
            .iter()
            .any(|(_, tensor)| tensor.format.is_quantized() || tensor.is_widened())
    }

    /// The number of matrices that are quantized in their files, but cannot stay packed.
    pub fn widened(&self) -> usize {
        self.spec.widened
    }

    /// The shapes of the layers that have keys and values of their own.
    pub fn kv_layers(&self) -> &[Heads] {
        &self.spec.kv_layers
    }

    pub fn cache_costs(&self, backend: &impl Backend) -> CacheCosts {
        CacheCosts::up_to(backend, &self.spec, self.spec.end())
    }

    /// The memory that each part will take once loaded.
    pub fn footprint(&self, backend: &impl Backend, quantization: Quantization) -> Footprint {
        Footprint::new(
            &self.spec,
            backend,
            quantization,
            self.config.tie_word_embeddings,
        )
    }

    /// All layers, as one stage.
    pub fn whole(&self) -> Stage {
        Stage::whole(self.config.num_hidden_layers)
    }

    /// Whether its layers can be on several devices.
    pub fn can_be_split(&self) -> bool {
        !self.spec.is_inseparable
    }

    /// The number of experts in a layer, and the number that a token visits.
    pub fn experts(&self) -> Option<(usize, usize)> {
        self.spec
            .routes
            .map(|routes| (routes.experts, routes.experts_per_token))
    }

    /// The size of the tables in the files, which is also what they take in host memory.
    pub fn table_bytes(&self) -> usize {
        let shards = self.spec.tables.iter().flat_map(|table| &table.shards);
        shards
            .map(|shard| shard.format.bytes(shard.padded_size()))
            .sum()
    }

    pub fn has_ngram_table(&self) -> bool {
        self.spec.tables.iter().any(TableSource::has_ngrams)
    }
}

fn describe_folder(folder: &Path) -> Result<Description, FileError> {
    let path = folder.join(files::CONFIG);
    let json = files::read_json(&path)?;
    Description::from_json(&json).map_err(|problem| FileError::new(&path, problem))
}

/// A pointer head takes the place of whatever output layer the configuration's class has or lacks.
fn describe_backbone(folder: &Path) -> Result<Description, FileError> {
    let path = folder.join(files::CONFIG);
    let mut fields: Map<String, Value> = files::read_json(&path)?;
    fields.remove("architectures");
    Description::from_json(&fields.into()).map_err(|problem| FileError::new(&path, problem))
}
