//! The rules, the dashboard and the runbook, and the chart's objects that carry them.

mod chart;
mod controller;
mod live;
mod prometheus;
mod promql;
mod rules;
mod runbook;
mod sources;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let tests = [
        live::tests(),
        runbook::tests(),
        rules::tests(),
        promql::tests(),
        chart::tests(),
    ];
    tests.into_iter().flatten().collect()
}
