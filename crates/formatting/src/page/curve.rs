//! One share against another, with limits drawn across.
//!
//! Only the line is SVG. The labels are HTML, so they keep their size on a narrow screen.

use super::axis::{Axis, Scale};
use super::chart::{Colour, caption};
use crate::html::escaped;

/// Each mark is a wider ring than the one before, so that marks in one place all show.
const FIRST_RING_PX: usize = 10;
const RING_GROWTH_PX: usize = 7;

pub struct CurveChart<'a> {
    pub title: &'a str,
    pub meaning: &'a str,
    /// Says which corner is best.
    pub better: &'a str,
    pub x_unit: &'a str,
    pub y_unit: &'a str,
    /// The curve is cut off where it leaves an axis that reaches this share.
    pub y_max: f64,
    pub points: Vec<Point>,
    pub limits: Vec<Limit>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

pub struct Limit {
    pub label: String,
    pub colour: Colour,
    pub y: f64,
    /// The point that was chosen under this limit, and its line in the legend.
    pub mark: Option<(Point, String)>,
}

impl CurveChart<'_> {
    pub(super) fn html(&self) -> String {
        let x_axis = Axis::reaching(1.0, Scale::Share);
        let y_axis = Axis::reaching(self.y_max, Scale::Share);
        let mut html = format!(
            "<figure class=\"curve\" style=\"--columns: {}; --rows: {}\">\n",
            x_axis.steps(),
            y_axis.steps()
        );
        html += &caption(self.title, self.better, self.meaning);
        html += &format!("<p class=\"y unit\">↑ {}</p>\n", escaped(self.y_unit));
        html += "<div class=\"plot\">\n";
        html += &y_axis.ticks("bottom");
        html += &self.line(&x_axis, &y_axis);
        for (index, limit) in self.limits.iter().enumerate() {
            html += &limit.html(index, &x_axis, &y_axis);
        }
        html += "</div>\n";
        html += &x_axis.ticks("left");
        html += &format!("<p class=\"unit\">{} →</p>\n", escaped(self.x_unit));
        html.extend(self.limits.iter().filter_map(Limit::legend_entry));
        html + "</figure>\n"
    }

    fn line(&self, x_axis: &Axis, y_axis: &Axis) -> String {
        let mut coordinates = String::new();
        for point in &self.points {
            let x = x_axis.position(point.x);
            let y = 100.0 - y_axis.position(point.y);
            coordinates += &format!("{x:.1},{y:.1} ");
        }
        format!(
            "<svg viewBox=\"0 0 100 100\" preserveAspectRatio=\"none\" role=\"img\" \
             aria-label=\"{}\"><polyline points=\"{coordinates}\"/></svg>\n",
            escaped(self.title)
        )
    }
}

impl Limit {
    fn html(&self, index: usize, x_axis: &Axis, y_axis: &Axis) -> String {
        let colour = self.colour.css();
        let mut html = format!(
            "<div class=\"limit\" style=\"bottom: {:.1}%; border-color: {colour}\">\
             <span>{}</span></div>\n",
            y_axis.position(self.y),
            escaped(&self.label)
        );
        if let Some((point, _)) = &self.mark {
            html += &format!(
                "<i class=\"ring\" style=\"left: {:.1}%; bottom: {:.1}%; width: {}px; \
                 border-color: {colour}\"></i>\n",
                x_axis.position(point.x),
                y_axis.position(point.y),
                FIRST_RING_PX + RING_GROWTH_PX * index
            );
        }
        html
    }

    fn legend_entry(&self) -> Option<String> {
        let (_, text) = self.mark.as_ref()?;
        Some(format!(
            "<p class=\"legend\"><i class=\"ring\" style=\"border-color: {}\"></i> {}</p>\n",
            self.colour.css(),
            escaped(text)
        ))
    }
}
