//! The results: a table to read, JSON, and the data of the charts.

use std::path::Path;
use std::{fmt, fs, io, thread};

use procfs::{CpuInfo, Current};
use serde::Serialize;

use crate::chart::{self, Breakdown, Point};
use crate::stats::{Target, Unit};

#[derive(Serialize)]
pub struct Report {
    machine: Machine,
    /// The sizes were cut down, so no verdict counts.
    quick: bool,
    rows: Vec<Row>,
    pub latency_by_size: Vec<Point>,
    pub breakdown: Option<Breakdown>,
    #[serde(skip)]
    scenario: String,
}

#[derive(Serialize)]
struct Machine {
    kernel: String,
    processor: String,
    cpus: usize,
}

#[derive(Serialize)]
pub struct Row {
    scenario: String,
    measure: String,
    figure: f64,
    unit: Unit,
    /// What was divided by what, if the figure is a ratio.
    terms: Option<Terms>,
    target: Option<Target>,
    met: Option<bool>,
}

#[derive(Serialize)]
struct Terms {
    measured: f64,
    reference: f64,
    unit: Unit,
}

impl Report {
    pub fn new(quick: bool) -> Self {
        Self {
            machine: Machine::this(),
            quick,
            rows: Vec::new(),
            latency_by_size: Vec::new(),
            breakdown: None,
            scenario: String::new(),
        }
    }

    pub fn begin(&mut self, scenario: String) {
        self.scenario = scenario;
    }

    pub fn figure(&mut self, measure: impl Into<String>, unit: Unit, figure: f64) -> &mut Row {
        let measure = measure.into();
        eprintln!("         {measure}: {}", unit.show(figure));
        self.rows.push_mut(Row {
            scenario: self.scenario.clone(),
            measure,
            figure,
            unit,
            terms: None,
            target: None,
            met: None,
        })
    }

    pub fn ratio(
        &mut self,
        measure: impl Into<String>,
        unit: Unit,
        [measured, reference]: [f64; 2],
    ) -> &mut Row {
        let row = self.figure(measure, Unit::Ratio, measured / reference);
        row.terms = Some(Terms {
            measured,
            reference,
            unit,
        });
        row
    }

    pub fn missed(&self) -> usize {
        let missed = |row: &&Row| row.met == Some(false);
        self.rows.iter().filter(missed).count()
    }

    /// A chart whose scenario did not run is left as an earlier run drew it.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let json = serde_json::to_string_pretty(self)?;
        fs::write(folder.join("results.json"), json + "\n")?;
        if !self.latency_by_size.is_empty() {
            fs::write(
                folder.join("latency.svg"),
                chart::latency(&self.latency_by_size),
            )?;
        }
        if let Some(breakdown) = &self.breakdown {
            fs::write(folder.join("stages.svg"), chart::stages(breakdown))?;
        }
        Ok(())
    }
}

impl Machine {
    fn this() -> Self {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let processors = CpuInfo::current().ok();
        let model = processors.as_ref().and_then(|all| all.model_name(0));
        Self {
            kernel: release.trim().to_owned(),
            processor: model.unwrap_or("unknown").to_owned(),
            cpus: thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

impl Row {
    pub fn target(&mut self, target: Target) {
        (self.target, self.met) = (Some(target), Some(target.is_met_by(self.figure)));
    }

    fn cells(&self) -> [String; 5] {
        let terms = self.terms.as_ref().map(|terms| {
            let show = |value| terms.unit.show(value);
            format!("{} / {}", show(terms.measured), show(terms.reference))
        });
        let target = self.target.map(|target| target.show(self.unit));
        let verdict = self.met.map(|met| if met { "met" } else { "MISSED" });
        [
            format!("  {}", self.measure),
            self.unit.show(self.figure),
            target.unwrap_or_default(),
            verdict.unwrap_or_default().to_owned(),
            terms.unwrap_or_default(),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![["Measure", "Figure", "Target", "", "From"].map(String::from)];
        for rows in self.rows.chunk_by(|a, b| a.scenario == b.scenario) {
            lines.push([&rows[0].scenario, "", "", "", ""].map(String::from));
            lines.extend(rows.iter().map(Row::cells));
        }
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        for line in &lines {
            let pad = |(column, cell)| format!("{cell:0$}", width(column).unwrap_or_default());
            let cells: Vec<_> = line.iter().enumerate().map(pad).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        let targets = self.rows.iter().filter(|row| row.met.is_some()).count();
        write!(f, "\n{} of {targets} targets met.", targets - self.missed())?;
        if self.quick {
            write!(
                f,
                " The targets are for the full sizes, so that means nothing."
            )?;
        }
        Ok(())
    }
}
