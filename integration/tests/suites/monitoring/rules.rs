//! The rules on made-up series.

use std::collections::BTreeSet;

use serde_json::Value;
use sluice_integration::network::Netns;

use super::promql::selectors;
use super::sources::{self, RULE_TESTS, RULES, Rule, items, text};

tests![
    promtool_accepts_the_rules_and_passes_the_unit_tests,
    the_unit_tests_cover_every_rule_firing_and_quiet,
];

fn promtool_accepts_the_rules_and_passes_the_unit_tests() {
    let netns = Netns::create();
    for (command, file) in [
        (&["check", "rules", "--lint-fatal"][..], RULES),
        (&["test", "rules"], RULE_TESTS),
    ] {
        let path = sources::path(file).display().to_string();
        netns.run("promtool", &[command, &[&path]].concat(), "");
    }
}

fn the_unit_tests_cover_every_rule_firing_and_quiet() {
    let file: Value = sources::yaml(RULE_TESTS);
    let cases = |kind: &'static str| {
        let groups = items(&file["tests"]).iter();
        groups
            .filter_map(move |group| group.get(kind))
            .flat_map(items)
    };
    let alerts: BTreeSet<_> = cases("alert_rule_test")
        .map(|case| {
            (
                text(&case["alertname"]),
                items(&case["exp_alerts"]).len().min(1),
            )
        })
        .collect();
    let records: BTreeSet<_> = cases("promql_expr_test")
        .flat_map(|case| selectors(text(&case["expr"])))
        .collect();
    for rule in sources::rules() {
        match rule {
            Rule::Alert { alert, .. } => {
                assert!(alerts.contains(&(&alert, 1)), "{alert} never fires");
                assert!(alerts.contains(&(&alert, 0)), "{alert} is never quiet");
            }
            Rule::Record { record, .. } => {
                assert!(records.contains(&*record), "{record} has no test");
            }
        }
    }
}
