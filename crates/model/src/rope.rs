//! The frequencies of rotary position embeddings, from either spelling of their configuration.

use std::f32::consts::TAU;

use reflexd_compute::Rotation;
use serde::Deserialize;

/// The part of `config.json` that concerns rotation.
#[derive(Deserialize)]
pub(crate) struct RopeConfig {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    /// Before `transformers` 5.
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
    max_position_embeddings: Option<f32>,
}

#[derive(Clone, Default, Deserialize)]
pub(crate) struct Parameters {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    rope_type: Option<String>,
    /// The oldest name of `rope_type`. Some files have both.
    r#type: Option<String>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    /// One for each frequency. A GGUF file has these in place of some kinds of scaling.
    #[serde(default)]
    divisors: Vec<f32>,
}

impl RopeConfig {
    pub(crate) fn parameters(&self) -> Parameters {
        let mut own = self
            .rope_scaling
            .clone()
            .or_else(|| self.rope_parameters.clone())
            .unwrap_or_default();
        let newer = self.rope_parameters.clone().unwrap_or_default();
        own.partial_rotary_factor = own
            .partial_rotary_factor
            .or(self.partial_rotary_factor)
            .or(newer.partial_rotary_factor);
        own.rope_theta = own.rope_theta.or(self.rope_theta).or(newer.rope_theta);
        own.original_max_position_embeddings = own
            .original_max_position_embeddings
            .or(self.max_position_embeddings);
        own
    }
}

impl Parameters {
    /// Only this share of a head's pairs turn.
    pub(crate) fn proportional(theta: f32, share: f32) -> Self {
        let rope_type = Some("proportional".into());
        Self {
            rope_type,
            rope_theta: Some(theta),
            partial_rotary_factor: Some(share),
            ..Self::default()
        }
    }

    fn kind(&self) -> &str {
        self.rope_type
            .as_deref()
            .or(self.r#type.as_deref())
            .unwrap_or("default")
    }

    /// YaRN is switched on by editing a configuration, whose `max_position_embeddings` is often left as it was.
    pub(crate) fn context(&self, stated: usize) -> Result<usize, String> {
        let stretched = self
            .original_max_position_embeddings
            .zip(self.factor)
            .filter(|_| self.kind() == "yarn");
        match stated.max(stretched.map_or(0, |(original, factor)| (original * factor) as usize)) {
            0 => Err("`max_position_embeddings` cannot be 0".into()),
            context => Ok(context),
        }
    }

    pub(crate) fn rotation(&self, head_size: usize) -> Result<Rotation<Vec<f32>>, String> {
        match self.partial_rotary_factor.unwrap_or(1.0) {
            share if share == 1.0 || self.kind() == "proportional" => self.turn_all(head_size),
            _ => Err("`partial_rotary_factor` is not supported".into()),
        }
    }

    /// For a head whose first few elements turn, as if they were a head of their own. Also returns how many do.
    pub(crate) fn partial_rotation(
        &self,
        size: usize,
        default_share: f32,
    ) -> Result<(Rotation<Vec<f32>>, usize), String> {
        let turning =
            (size as f32 * self.partial_rotary_factor.unwrap_or(default_share)).round() as usize;
        if !(2..=size).contains(&turning) || !turning.is_multiple_of(2) {
            return Err(format!(
                "`partial_rotary_factor` would turn {turning} of a head's {size} elements"
            ));
        }
        let mut rotation = self.turn_all(turning)?;
        rotation.frequencies.resize(size / 2, 0.0);
        Ok((rotation, turning))
    }

    fn turn_all(&self, size: usize) -> Result<Rotation<Vec<f32>>, String> {
        let theta = positive("rope_theta", self.rope_theta.or(Some(10_000.0)))?;
        let unscaled = (0..size)
            .step_by(2)
            .map(|index| theta.powf(index as f32 / size as f32).recip());
        let factor = || positive("factor", self.factor);
        // Each frequency keeps a share of its speed, and is slowed by the factor in the rest.
        let blend =
            |frequency: f32, kept: f32| Ok((1.0 - kept) * frequency / factor()? + kept * frequency);
        let scale = |(pair, frequency): (usize, f32)| match self.kind() {
            "default" => Ok(frequency),
            "linear" => blend(frequency, 0.0),
            "llama3" => blend(frequency, self.kept_by_llama3(frequency)?),
            "yarn" => blend(frequency, self.kept_by_yarn(pair, size, theta)?),
            "proportional"
                if pair
                    >= (self.partial_rotary_factor.unwrap_or(1.0) * size as f32) as usize / 2 =>
            {
                Ok(0.0)
            }
            "proportional" => Ok(frequency / positive("factor", self.factor.or(Some(1.0)))?),
            other => Err(format!(
                "the RoPE scaling {other:?} is not supported; reflexd knows linear, llama3, proportional and yarn"
            )),
        };
        let mut frequencies: Vec<f32> =
            unscaled.enumerate().map(scale).collect::<Result<_, _>>()?;
        if ![0, frequencies.len()].contains(&self.divisors.len()) {
            return Err(format!(
                "RoPE has {} divisors for {} frequencies",
                self.divisors.len(),
                frequencies.len()
            ));
        }
        for (frequency, &divisor) in frequencies.iter_mut().zip(&self.divisors) {
            *frequency /= positive("divisor", Some(divisor))?;
        }
        Ok(Rotation {
            frequencies,
            magnitude: if self.kind() == "yarn" {
                self.yarn_magnitude()?
            } else {
                1.0
            },
        })
    }

    fn original_context(&self) -> Result<f32, String> {
        positive(
            "original_max_position_embeddings",
            self.original_max_position_embeddings,
        )
    }

    /// All for a frequency that turned many times within the original context, and nothing for one that turned few times.
    fn kept_by_llama3(&self, frequency: f32) -> Result<f32, String> {
        let few = positive("low_freq_factor", self.low_freq_factor)?;
        let many = positive("high_freq_factor", self.high_freq_factor)?;
        Ok(match self.original_context()? * frequency / TAU {
            turns if turns >= many => 1.0,
            turns if turns <= few => 0.0,
            turns => (turns - few) / (many - few),
        })
    }

    /// Likewise, but it falls evenly from pair to pair.
    fn kept_by_yarn(&self, pair: usize, size: usize, theta: f32) -> Result<f32, String> {
        let context = self.original_context()?;
        let pair_with =
            |turns: f32| size as f32 * (context / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut first = pair_with(positive("beta_fast", self.beta_fast.or(Some(32.0)))?);
        let mut last = pair_with(positive("beta_slow", self.beta_slow.or(Some(1.0)))?);
        if self.truncate != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(size as f32 - 1.0));
        Ok(1.0
            - ((pair as f32 - first) / if first == last { 0.001 } else { last - first })
                .clamp(0.0, 1.0))
    }

    fn yarn_magnitude(&self) -> Result<f32, String> {
        let stretch = positive("factor", self.factor)?.max(1.0).ln();
        let scale = |weight: f32| 0.1 * weight * stretch + 1.0;
        let weights = self
            .mscale
            .zip(self.mscale_all_dim)
            .filter(|&(own, all)| own != 0.0 && all != 0.0);
        let usual = weights.map_or(scale(1.0), |(own, all)| scale(own) / scale(all));
        positive("attention_factor", self.attention_factor.or(Some(usual)))
    }
}

fn positive(name: &str, value: Option<f32>) -> Result<f32, String> {
    value
        .filter(|value| value.is_finite() && *value > 0.0)
        .ok_or(format!("RoPE needs a positive `{name}`"))
}
