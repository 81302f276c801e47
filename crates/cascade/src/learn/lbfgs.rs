//! Minimizes a smooth convex function by L-BFGS.

use std::collections::VecDeque;

use ndarray::Array1;

const MAX_STEPS: usize = 40;
const HISTORY_SIZE: usize = 8;
const MAX_HALVINGS: usize = 20;

/// A step must gain this share of what its slope predicts.
const ARMIJO_FACTOR: f32 = 1e-4;

/// A step, and the change of the gradient along it.
struct Curvature {
    step: Array1<f32>,
    change: Array1<f32>,
    product: f32,
}

/// A point, with the function's value and gradient there.
struct Iterate {
    point: Array1<f32>,
    value: f32,
    gradient: Array1<f32>,
}

/// Starts from zero. `evaluate` gives the value and the gradient.
pub(super) fn minimize(
    size: usize,
    evaluate: impl Fn(&Array1<f32>) -> (f32, Array1<f32>),
) -> Array1<f32> {
    let iterate_at = |point: Array1<f32>| {
        let (value, gradient) = evaluate(&point);
        Iterate {
            point,
            value,
            gradient,
        }
    };
    let mut current = iterate_at(Array1::zeros(size));
    let mut history = VecDeque::new();

    for _ in 0..MAX_STEPS {
        let direction = direction(&current.gradient, &history);
        let Some(next) = line_search(&current, &direction, iterate_at) else {
            break;
        };

        let step = &next.point - &current.point;
        let change = &next.gradient - &current.gradient;
        let product = step.dot(&change);
        if product > 0.0 {
            history.truncate(HISTORY_SIZE - 1);
            history.push_front(Curvature {
                step,
                change,
                product,
            });
        }
        current = next;
    }
    current.point
}

/// Halves the step until it gains enough.
fn line_search(
    from: &Iterate,
    direction: &Array1<f32>,
    iterate_at: impl Fn(Array1<f32>) -> Iterate,
) -> Option<Iterate> {
    let slope = direction.dot(&from.gradient);
    for halvings in 0..MAX_HALVINGS {
        let length = 0.5_f32.powi(halvings as i32);
        let next = iterate_at(&from.point + &(direction * length));
        if next.value < from.value + ARMIJO_FACTOR * length * slope {
            return Some(next);
        }
    }
    None
}

/// The two-loop recursion. `history` is newest first.
fn direction(gradient: &Array1<f32>, history: &VecDeque<Curvature>) -> Array1<f32> {
    let mut direction = -gradient;
    let mut weights = Vec::new();
    for past in history {
        let weight = past.step.dot(&direction) / past.product;
        direction.scaled_add(-weight, &past.change);
        weights.push(weight);
    }

    if let Some(newest) = history.front() {
        direction *= newest.product / newest.change.dot(&newest.change);
    }

    for (past, weight) in history.iter().zip(weights).rev() {
        let excess = past.change.dot(&direction) / past.product;
        direction.scaled_add(weight - excess, &past.step);
    }
    direction
}
