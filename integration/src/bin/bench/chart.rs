//! The two charts, as SVG.

use serde::Serialize;

use crate::stats::Unit;

const WIDTH: f64 = 760.0;
/// Told apart also by the colour-blind.
const COLOURS: [&str; 4] = ["#0072b2", "#777777", "#d55e00", "#e69f00"];

/// The median time from an API write, at one size.
#[derive(Serialize)]
pub struct Point {
    pub line: String,
    pub services: u32,
    pub seconds: f64,
}

/// Medians of one change, in seconds.
#[derive(Serialize)]
pub struct Breakdown {
    pub size: String,
    pub delivery: f64,
    pub stages: Vec<(&'static str, f64)>,
    pub bare_commit: f64,
}

/// Maps values to pixels, by their logarithm.
struct Axis {
    values: [f64; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn at(&self, value: f64) -> f64 {
        let ([least, most], [from, to]) = (self.values, self.pixels);
        from + (to - from) * (value / least).ln() / (most / least).ln()
    }
}

fn range(values: impl Iterator<Item = f64> + Clone) -> [f64; 2] {
    [
        values.clone().fold(f64::MAX, f64::min),
        values.fold(0.0, f64::max),
    ]
}

pub fn latency(points: &[Point]) -> String {
    let [fewest, most] = range(points.iter().map(|point| point.services.into()));
    let [fastest, slowest] = range(points.iter().map(|point| point.seconds.log10() + 9.0));
    let decade = |power: f64| 10_f64.powf(power - 9.0);
    let x = Axis {
        values: [fewest / 1.2, most * 1.2],
        pixels: [70.0, 560.0],
    };
    let y = Axis {
        values: [decade(fastest.floor()), decade(slowest.floor() + 1.0)],
        pixels: [350.0, 70.0],
    };
    let mut body = text(315.0, 392.0, "middle", "Services, with 10 endpoints each");
    let powers = (0..15).map(f64::from);
    for power in powers.filter(|power| (fastest.floor()..=slowest + 1.0).contains(power)) {
        let at = y.at(decade(power));
        body += &format!("<path d='M70 {at:.1}H560' stroke='#ddd'/>\n");
        body += &text(62.0, at + 4.0, "end", &Unit::Seconds.show(decade(power)));
    }
    let mut sizes: Vec<_> = points.iter().map(|point| point.services).collect();
    sizes.sort_unstable();
    sizes.dedup();
    for size in sizes {
        body += &text(x.at(size.into()), 370.0, "middle", &size.to_string());
    }
    let mut names: Vec<&str> = Vec::new();
    for point in points {
        names.extend((!names.contains(&&*point.line)).then_some(&*point.line));
    }
    for ((name, colour), row) in names.iter().zip(COLOURS.iter().cycle()).zip(0..) {
        let mut line: Vec<_> = points.iter().filter(|point| point.line == *name).collect();
        line.sort_by_key(|point| point.services);
        let mut corners = String::new();
        for point in line {
            let (x, y) = (x.at(point.services.into()), y.at(point.seconds));
            corners += &format!("{x:.1},{y:.1} ");
            body += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='3.5' fill='{colour}'/>\n");
        }
        let (stroke, at) = (format!("stroke='{colour}' stroke-width='2'"), 80 + 22 * row);
        body += &format!("<polyline points='{corners}' fill='none' {stroke}/>\n");
        body += &format!("<path d='M575 {at}h20' {stroke}/>\n");
        body += &text(602.0, f64::from(at + 4), "start", name);
    }
    let about = "Median for one replaced endpoint. Both axes are logarithmic.";
    page(410.0, "From API write to kernel commit", about, &body)
}

pub fn stages(breakdown: &Breakdown) -> String {
    let stages = breakdown.stages.iter().map(|&stage| (stage, COLOURS[0]));
    let bare = (("bare netlink commit", breakdown.bare_commit), COLOURS[1]);
    let bars: Vec<_> = stages.chain([bare]).collect();
    let [_, longest] = range(bars.iter().map(|((_, seconds), _)| *seconds));
    let (mut body, mut top) = (String::new(), 70.0);
    for ((name, seconds), colour) in bars {
        let length = 500.0 * seconds / longest;
        body += &text(152.0, top + 16.0, "end", name);
        body +=
            &format!("<rect x='160' y='{top}' width='{length:.1}' height='22' fill='{colour}'/>\n");
        body += &text(
            168.0 + length,
            top + 16.0,
            "start",
            &Unit::Seconds.show(seconds),
        );
        top += 32.0;
    }
    let about = format!(
        "Medians for one replaced endpoint at {}. Before them, the API server takes {} to deliver it.",
        breakdown.size,
        Unit::Seconds.show(breakdown.delivery),
    );
    page(top + 10.0, "Where the microseconds go", &about, &body)
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{content}</text>\n")
}

/// It has a background of its own, to be legible on a dark page.
fn page(height: f64, title: &str, about: &str, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13' fill='#222'>\n\
         <title>{title}</title>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='20' y='28' font-size='17' font-weight='bold'>{title}</text>\n\
         <text x='20' y='48' fill='#555'>{about}</text>\n\
         {body}</svg>\n"
    )
}
