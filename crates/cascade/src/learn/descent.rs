//! Minimizes a smooth convex function by L-BFGS.

use std::collections::VecDeque;

use ndarray::Array1;

const STEPS: usize = 40;
const MEMORY: usize = 8;
const MAX_HALVINGS: usize = 20;

/// A step must gain this share of what its slope promises.
const SUFFICIENT_GAIN: f32 = 1e-4;

/// A step, and the change of the gradient along it.
struct Curvature {
    step: Array1<f32>,
    change: Array1<f32>,
    product: f32,
}

/// Starts from zero. `evaluate` gives the value and the gradient.
pub(super) fn minimize(
    size: usize,
    evaluate: impl Fn(&Array1<f32>) -> (f32, Array1<f32>),
) -> Array1<f32> {
    let (mut point, mut history) = (Array1::zeros(size), VecDeque::new());
    let (mut value, mut gradient) = evaluate(&point);
    for _ in 0..STEPS {
        let direction = direction(&gradient, &history);
        let slope = direction.dot(&gradient);
        let attempt = |halvings: usize| {
            let length = 0.5_f32.powi(halvings as i32);
            let next = &point + &(&direction * length);
            let (next_value, next_gradient) = evaluate(&next);
            (next_value < value + SUFFICIENT_GAIN * length * slope).then_some((
                next,
                next_value,
                next_gradient,
            ))
        };
        let Some((next, next_value, next_gradient)) = (0..MAX_HALVINGS).find_map(attempt) else {
            break;
        };
        let (step, change) = (&next - &point, &next_gradient - &gradient);
        let product = step.dot(&change);
        if product > 0.0 {
            history.truncate(MEMORY - 1);
            history.push_front(Curvature {
                step,
                change,
                product,
            });
        }
        (point, value, gradient) = (next, next_value, next_gradient);
    }
    point
}

/// `history` is newest first.
fn direction(gradient: &Array1<f32>, history: &VecDeque<Curvature>) -> Array1<f32> {
    let mut direction = -gradient;
    let remove = |past: &Curvature| {
        let weight = past.step.dot(&direction) / past.product;
        direction.scaled_add(-weight, &past.change);
        weight
    };
    let weights: Vec<f32> = history.iter().map(remove).collect();
    direction *= history
        .front()
        .map_or(1.0, |last| last.product / last.change.dot(&last.change));
    for (past, weight) in history.iter().zip(weights).rev() {
        let excess = past.change.dot(&direction) / past.product;
        direction.scaled_add(weight - excess, &past.step);
    }
    direction
}
