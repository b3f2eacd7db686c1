use expect_test::expect;
use itertools::Itertools;
use sluice_proto::admin as api;

use super::findings::{Look, Round, digest};
use super::report::Survey;
use crate::clock::at;
use crate::cluster::fixtures::objects;
use crate::cluster::inventory::Objects;
use crate::error::Error;
use crate::fleet::admin::Scope;
use crate::fleet::simulated::{self, NODES, peak_memory, traffic_of};
use crate::terminal::Report;

/// What an agent says that has seen these objects.
fn summaries(inventory: &[Objects]) -> api::Summaries {
    let summary = |objects: &Objects| api::ServiceSummary {
        service: objects.service.id(),
        applied: true,
        digest: digest(objects),
        ..api::ServiceSummary::default()
    };
    api::Summaries {
        services: inventory.iter().map(summary).collect(),
    }
}

fn look(in_api: &str, in_agent: &str) -> Look {
    let mut round = Round::new(vec![objects(in_api, in_api)], at(0));
    let answer = summaries(&[objects(in_agent, "")]);
    round.add("a", &answer, api::Traffic::default());
    round.finish(&[("a", Ok(()))])
}

#[test]
fn a_difference_counts_only_if_it_lasts_while_the_api_stands_still() {
    for (first, second, is_wrong, is_changing) in [
        (("1", "2"), ("1", "2"), true, false),
        (("1", "2"), ("1", "1"), false, false),
        (("1", "1"), ("1", "2"), false, false),
        (("1", "2"), ("2", "3"), false, true),
        (("1, 2 unready", "1"), ("1, 2 unready", "1"), false, false),
    ] {
        let look = look(second.0, second.1).confirmed_by(&look(first.0, first.1));
        let seen = (!look.findings.is_empty(), !look.changing.is_empty());
        assert_eq!(seen, (is_wrong, is_changing), "{first:?} {second:?}");
    }
}

#[test]
fn a_service_that_only_one_side_has_is_a_difference() {
    let mut round = Round::new(vec![objects("1", "1")], at(0));
    let mut other = objects("1", "1");
    other.service.name = "old".into();
    round.add("a", &summaries(&[other]), api::Traffic::default());
    let report = Survey::new(Scope::All, round.finish(&[("a", Ok(()))]), false);
    assert!(!report.is_sound());
    expect![[r#"
        shop/old
          the API lacks it, and the agent has it, on a
        shop/web
          the agent does not know it, on a

        Something is wrong with 2 of 2 Services in all namespaces, on 1 of 1 node.
        `kubectl sluice explain -n NAMESPACE svc/NAME` has the details.
    "#]]
    .assert_eq(&report.page().to_string());
}

#[test]
fn a_service_that_agrees_everywhere_can_still_be_dropping() {
    use api::Refusal::{LocalPolicy, SourceRange, UndefinedPort};
    for (why, count, is_wrong) in [
        (LocalPolicy, 10, true),
        (UndefinedPort, 10, true),
        (LocalPolicy, 9, false),
        (SourceRange, 99, false),
    ] {
        let inventory = vec![objects("1", "1")];
        let answer = summaries(&inventory);
        let mut web = api::ServiceTraffic {
            service: "shop/web".into(),
            ..Default::default()
        };
        web.counts.recently_refused = [(why, count)].into();
        let mut round = Round::new(inventory, at(0));
        round.add(
            "a",
            &answer,
            api::Traffic {
                services: vec![web],
                ..Default::default()
            },
        );
        assert_eq!(
            !round.finish(&[]).findings.is_empty(),
            is_wrong,
            "{why} {count}"
        );
    }
}

#[test]
fn a_thousand_nodes_with_five_thousand_services_fit_on_a_screen_and_in_memory() {
    let inventory = simulated::inventory(|service| service % 10 == 9);
    let usual = summaries(&inventory);
    // A few agents have fallen behind with everything, and many with one Service.
    let behind = summaries(&simulated::inventory(|service| service % 10 != 9));
    let mut odd = usual.clone();
    odd.services[4000].applied = false;
    let names = (0..NODES).map(simulated::node).collect_vec();
    let mut round = Round::new(inventory, at(0));
    let peak = peak_memory(|| {
        for (number, node) in names.iter().enumerate().skip(1) {
            let answer = match number % 100 {
                7 => &behind,
                50.. => &odd,
                _ => &usual,
            };
            let abandoned = api::Counts {
                abandoned: 1,
                ..api::Counts::default()
            };
            let traffic = api::Traffic {
                services: vec![traffic_of(4500, abandoned)],
                ..api::Traffic::default()
            };
            round.add(node, answer, traffic);
        }
    });
    assert!(peak < 4, "{peak} MiB");
    let mut outcomes = names.iter().map(|name| (&**name, Ok(()))).collect_vec();
    outcomes[0].1 = Err(Error::NoAgent);
    let page = Survey::new(Scope::All, round.finish(&outcomes), false).page();
    let page = page.to_string();
    let lines = page.lines().collect_vec();
    assert!(lines.len() < 60, "{page}");
    expect![[r#"
        shop/s4500
          web-1: connections pile up at 10.1.17.148:8080: 0 open, 0 unanswered, 999 abandoned by their clients
          the agent's cluster IPs or ready endpoints differ from the API's, on n007, n107, n207 and 7 more
        shop/s4000
          the agent has not written all of it to the kernel, on n050, n051, n052 and 497 more
          the agent's cluster IPs or ready endpoints differ from the API's, on n007, n107, n207 and 7 more
        shop/s0000
          the agent's cluster IPs or ready endpoints differ from the API's, on n007, n107, n207 and 7 more
        --all shows 4980 more Services.

        Nodes that are not confirmed:
          n000: no agent

        Something is wrong with 5000 of 5000 Services in all namespaces, on 999 of 1000 nodes.
        `kubectl sluice explain -n NAMESPACE svc/NAME` has the details."#]].assert_eq(&[&lines[..8], &lines[lines.len() - 7..]].concat().join("\n"));
}
