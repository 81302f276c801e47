//! Horizontal bars over an axis. They are HTML and not SVG, so their text wraps and keeps its size.

use super::axis::{Axis, Scale};
use super::chart::{Better, Colour, caption};
use crate::html::escaped;

pub struct BarChart<'a> {
    pub title: &'a str,
    /// What is measured, for a reader who knows none of the terms.
    pub meaning: &'a str,
    /// `None` if a longer bar is neither better nor worse.
    pub better: Option<Better>,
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
        let least = match self.scale {
            Scale::Share => 1.0,
            Scale::SmallShare => 0.05,
            Scale::Number | Scale::Dollars => 0.0,
        };
        let bars = self.groups.iter().flat_map(|group| &group.bars);
        let largest = bars.filter_map(|bar| bar.value).fold(least, f64::max);
        Axis::reaching(largest, self.scale)
    }

    pub(super) fn html(&self) -> String {
        let axis = self.axis();
        let better = match self.better {
            Some(Better::Higher) => "Higher is better →",
            Some(Better::Lower) => "← Lower is better",
            None => "Not a ranking",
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_seen_against_the_whole_unless_it_is_a_small_one() {
        for (scale, expected) in [(Scale::Share, "2.0"), (Scale::SmallShare, "40.0")] {
            let chart = BarChart {
                title: "",
                meaning: "",
                better: Some(Better::Lower),
                scale,
                unit: "",
                groups: Vec::new(),
            };
            assert_eq!(format!("{:.1}", chart.axis().position(0.02)), expected);
        }
    }
}
