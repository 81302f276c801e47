//! A report as one HTML file, which has no script and loads nothing.
//!
//! Callers give only text, and all of it is escaped here, so no name can become markup.

mod axis;
mod bars;
mod chart;
mod curve;

pub use self::axis::Scale;
pub use self::bars::{Bar, BarChart, BarGroup};
pub use self::chart::{Better, Colour};
pub use self::curve::{CurveChart, Limit, Point};
use crate::html::escaped;

const STYLE: &str = include_str!("style.css");

pub struct Page {
    html: String,
}

impl Page {
    /// A page opens with its `finding`, under a small line that says what `kind` of report it is.
    pub fn new(kind: &str, finding: &str) -> Self {
        let kind = escaped(kind);
        let finding = escaped(finding);
        let html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width\">\n\
             <meta name=\"color-scheme\" content=\"light dark\">\n\
             <title>{kind}</title>\n<style>\n{STYLE}</style>\n\
             <p class=\"kind\">{kind}</p>\n<h1>{finding}</h1>\n"
        );
        Self { html }
    }

    pub fn heading(&mut self, text: &str) {
        self.html += &format!("<h2>{}</h2>\n", escaped(text));
    }

    pub fn subheading(&mut self, text: &str) {
        self.html += &format!("<h3>{}</h3>\n", escaped(text));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.html += &format!("<p>{}</p>\n", escaped(text));
    }

    /// The finding of one part of the page.
    pub fn finding(&mut self, text: &str) {
        self.html += &format!("<p class=\"finding\">{}</p>\n", escaped(text));
    }

    /// Something that limits what the figures show.
    pub fn caution(&mut self, text: &str) {
        self.html += &format!("<p class=\"caution\">{}</p>\n", escaped(text));
    }

    /// Terms, each with what is to be said of it.
    pub fn terms(&mut self, terms: &[(String, String)]) {
        self.html += "<dl>\n";
        for (term, text) in terms {
            self.html += &format!("<dt>{}</dt><dd>{}</dd>\n", escaped(term), escaped(text));
        }
        self.html += "</dl>\n";
    }

    /// The charts stand side by side where there is room.
    pub fn bar_charts(&mut self, charts: &[BarChart<'_>]) {
        self.html += "<div class=\"charts\">\n";
        self.html.extend(charts.iter().map(BarChart::html));
        self.html += "</div>\n";
    }

    pub fn curve_chart(&mut self, chart: &CurveChart<'_>) {
        self.html += &chart.html();
    }

    pub fn finish(self) -> String {
        self.html + "</html>\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_becomes_markup() {
        let text = "<script>\"\u{202e}";
        let mut page = Page::new(text, text);
        page.heading(text);
        page.subheading(text);
        page.paragraph(text);
        page.finding(text);
        page.caution(text);
        page.terms(&[(text.into(), text.into())]);
        let bar = Bar {
            label: text.into(),
            colour: Colour(0),
            value: Some(1.0),
            text: text.into(),
        };
        page.bar_charts(&[BarChart {
            title: text,
            meaning: text,
            better: Some(Better::Lower),
            scale: Scale::Number,
            unit: text,
            groups: vec![BarGroup {
                label: text.into(),
                bars: vec![bar],
            }],
        }]);
        page.curve_chart(&CurveChart {
            title: text,
            meaning: text,
            better: text,
            x_unit: text,
            y_unit: text,
            y_max: 1.0,
            points: Vec::new(),
            limits: vec![Limit {
                label: text.into(),
                colour: Colour(0),
                y: 0.5,
                mark: Some((Point { x: 0.5, y: 0.5 }, text.into())),
            }],
        });

        let html = page.finish();
        assert!(html.contains("<h1>&lt;script&gt;&quot;</h1>"));
        assert!(!html.contains("<script"));
    }
}
