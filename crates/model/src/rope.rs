//! The frequencies of rotary position embeddings, from either spelling of their configuration.

use std::f32::consts::TAU;

use serde::Deserialize;

/// The part of `config.json` that concerns rotation.
#[derive(Deserialize)]
pub(crate) struct RopeConfig {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    /// Before `transformers` 5.
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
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
}

impl RopeConfig {
    pub(crate) fn frequencies(&self, head_size: usize) -> Result<Vec<f32>, String> {
        let mut parameters = self.rope_scaling.clone().or_else(|| self.rope_parameters.clone()).unwrap_or_default();
        parameters.partial_rotary_factor = parameters.partial_rotary_factor.or(self.partial_rotary_factor);
        parameters.rope_theta =
            parameters.rope_theta.or(self.rope_theta).or(self.rope_parameters.as_ref().and_then(|new| new.rope_theta));
        parameters.frequencies(head_size)
    }
}

impl Parameters {
    /// Only this share of a head's pairs turn.
    pub(crate) fn proportional(theta: f32, share: f32) -> Self {
        let rope_type = Some("proportional".into());
        Self { rope_type, rope_theta: Some(theta), partial_rotary_factor: Some(share), ..Self::default() }
    }

    /// Radians per position for each pair of a head's elements.
    pub(crate) fn frequencies(&self, head_size: usize) -> Result<Vec<f32>, String> {
        let theta = positive("rope_theta", self.rope_theta.or(Some(10_000.0)))?;
        let unscaled = (0..head_size).step_by(2).map(|index| theta.powf(index as f32 / head_size as f32).recip());
        let share = self.partial_rotary_factor.unwrap_or(1.0);
        match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "proportional" => {
                let (turning, factor) =
                    ((share * head_size as f32) as usize / 2, positive("factor", self.factor.or(Some(1.0)))?);
                Ok(unscaled.enumerate().map(|(pair, each)| if pair < turning { each / factor } else { 0.0 }).collect())
            }
            _ if share != 1.0 => Err("`partial_rotary_factor` is not supported".into()),
            "default" => Ok(unscaled.collect()),
            "linear" => unscaled.map(|frequency| Ok(frequency / positive("factor", self.factor)?)).collect(),
            "llama3" => unscaled.map(|frequency| self.scale_like_llama3(frequency)).collect(),
            other => Err(format!(
                "the RoPE scaling {other:?} is not supported; reflexd knows linear, llama3 and proportional"
            )),
        }
    }

    /// Slows the frequencies that turned few times within the original context, keeps the fast ones, and blends between.
    fn scale_like_llama3(&self, frequency: f32) -> Result<f32, String> {
        let context = positive("original_max_position_embeddings", self.original_max_position_embeddings)?;
        let few = positive("low_freq_factor", self.low_freq_factor)?;
        let many = positive("high_freq_factor", self.high_freq_factor)?;
        let turns = context * frequency / TAU;
        let kept = if turns >= many {
            1.0
        } else if turns <= few {
            0.0
        } else {
            (turns - few) / (many - few)
        };
        Ok((1.0 - kept) * frequency / positive("factor", self.factor)? + kept * frequency)
    }
}

fn positive(name: &str, value: Option<f32>) -> Result<f32, String> {
    value.filter(|value| value.is_finite() && *value > 0.0).ok_or(format!("RoPE needs a positive `{name}`"))
}
