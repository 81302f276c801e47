//! Horizontal bars over an axis. They are HTML and not SVG, so their text wraps and keeps its size.

use super::axis::{Axis, Scale};
use super::chart::{Better, Colour, caption};
use crate::html::escaped;

pub struct BarChart<'a> {
    pub title: &'a str,
    /// What is measured, for a reader who knows none of the terms.
    pub meaning: &'a str,
    pub better: Better,
    pub scale: Scale,
    pub unit: &'a str,
    pub groups: Vec<BarGroup>,
}

pub struct BarGroup {
    /// An empty label is not shown.
    pub label: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub label: String,
    pub colour: Colour,
    pub value: Option<f64>,
    /// The value in words, or the reason why there is none.
    pub text: String,
}

impl BarChart<'_> {
    fn axis(&self) -> Axis {
        // A share to maximize is seen against the whole. One to minimize would vanish there.
        let least = match (self.scale, self.better) {
            (Scale::Share, Better::Higher) => 1.0,
            (Scale::Share, Better::Lower) => 0.05,
            _ => 0.0,
        };
        let bars = self.groups.iter().flat_map(|group| &group.bars);
        let largest = bars.filter_map(|bar| bar.value).fold(least, f64::max);
        Axis::reaching(largest, self.scale)
    }

    pub(super) fn html(&self) -> String {
        let axis = self.axis();
        let better = match self.better {
            Better::Higher => "Higher is better →",
            Better::Lower => "← Lower is better",
        };
        let mut html = format!("<figure style=\"--columns: {}\">\n", axis.steps());
        html += &caption(self.title, better, self.meaning);
        for group in &self.groups {
            if !group.label.is_empty() {
                html += &format!("<p class=\"group\">{}</p>\n", escaped(&group.label));
            }
            html.extend(group.bars.iter().map(|bar| bar.html(&axis)));
        }
        html += &axis.ticks("left");
        html + &format!("<p class=\"unit\">{}</p>\n</figure>\n", escaped(self.unit))
    }
}

impl Bar {
    fn html(&self, axis: &Axis) -> String {
        let width = axis.position(self.value.unwrap_or(0.0)).clamp(0.0, 100.0);
        format!(
            "<p class=\"bar\"><span>{}</span> <b>{}</b></p>\
             <div class=\"track\"><div style=\"width: {width:.1}%; background: {}\"></div></div>\n",
            escaped(&self.label),
            escaped(&self.text),
            self.colour.css()
        )
    }
}
