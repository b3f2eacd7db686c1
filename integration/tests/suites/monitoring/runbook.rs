//! The runbook has a section for each alert, and its commands show what it says.

use std::collections::BTreeSet;
use std::path::PathBuf;

use sluice_integration::api::NAMESPACE;
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::network::ruleset::{NfChainPolicy, NfFamily, NfHook, Table};
use sluice_integration::{Bed, Family, Launch, Protocol, Served, plan, sandbox, wait_for};

use super::controller;
use super::sources::{self, RUNBOOK, Rule};

tests![
    alerts_and_sections_match,
    the_commands_lead_from_a_silent_service_to_each_cause,
];

fn alerts_and_sections_match() {
    let mut alerts = BTreeSet::new();
    for rule in sources::rules() {
        if let Rule::Alert {
            alert, annotations, ..
        } = rule
        {
            assert_eq!(
                annotations.runbook,
                format!("{RUNBOOK}#{}", alert.to_lowercase())
            );
            alerts.insert(alert);
        }
    }
    let runbook = sources::read(RUNBOOK);
    let (_, part) = runbook
        .split_once("\n## Alerts\n")
        .expect("a part on alerts");
    let sections = part.lines().filter_map(|line| line.strip_prefix("### "));
    assert_eq!(BTreeSet::from_iter(sections.map(str::to_owned)), alerts);
}

/// An operator's shell on a node, with the runbook's variables set.
struct Shell<'a> {
    bed: &'a Bed,
    service: &'a Served,
    kubeconfig: PathBuf,
}

impl Shell<'_> {
    /// Runs the commands under a heading until their output has all of `present`, and none of `absent`.
    #[track_caller]
    fn expect(&self, heading: &str, present: &[&str], absent: &[&str]) {
        let runbook = sources::read(RUNBOOK);
        let (_, section) = runbook
            .split_once(&format!(" {heading}\n"))
            .expect("the heading");
        let (_, block) = section.split_once("```sh\n").expect("commands");
        let (script, _) = block.split_once("```").expect("the end of the commands");
        let target = self.service.cluster_ip().target(Family::V4, Protocol::Tcp);
        let mut command = sandbox::command(&sandbox::program("sh"));
        command
            .args(["-c", script])
            .env("KUBECONFIG", &self.kubeconfig)
            .env("NS", NAMESPACE)
            .env("SVC", self.service.name())
            .env("IP", target.address.ip().to_string())
            .env("PORT", target.address.port().to_string());
        wait_for(
            &format!("{heading} to show {present:?} and not {absent:?}"),
            || {
                let output = self
                    .bed
                    .a
                    .netns
                    .enter(|| command.output())
                    .expect("run a shell");
                let output =
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
                let has = |word: &&str| output.contains(word);
                let matches = present.iter().all(has) && !absent.iter().any(has);
                matches.then_some(()).ok_or(output)
            },
        );
    }
}

fn the_commands_lead_from_a_silent_service_to_each_cause() {
    let bed = controller::bed();
    let slices = controller::start(&bed);
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    let [client, pod] = bed.a.pods(["client", "backend"]);
    controller::put_pod(&bed, &pod, "web");
    let web = bed.set_service(&controller::service("web", "wbe"));
    let frontend = web.cluster_ip().family(Family::V4).protocol(Protocol::Tcp);
    let shell = Shell {
        bed: &bed,
        service: &web,
        kubeconfig: bed.control.kubeconfig(User::Admin, ControlPlane::address()),
    };
    let ip = pod.ips.v4.to_string();
    let (ready, unready) = (format!("{ip} ready=true"), format!("{ip} ready=false"));
    let slot = format!(": {ip} . {}", plan::TARGET_PORT);

    shell.expect("The selector", &["app=wbe", "No resources found"], &[&ip]);
    bed.set_service(&controller::service("web", "web"));
    shell.expect("The selector", &["app=web", &ip], &[]);

    controller::set_ready(&bed, &pod, false);
    shell.expect("The readiness probe", &["backend ready=False"], &[]);
    shell.expect("The EndpointSlice controller", &[&unready], &[]);
    shell.expect("Sluice", &["is a frontend"], &[&slot]);
    client.assert_refused(&frontend);

    slices.kill();
    controller::set_ready(&bed, &pod, true);
    shell.expect("The readiness probe", &["backend ready=True"], &[]);
    shell.expect("The EndpointSlice controller", &[&unready], &[&ready]);
    let _slices = controller::start(&bed);
    shell.expect("The EndpointSlice controller", &[&ready], &[]);

    let age = r#"sluice_data_age_seconds{resource="endpointslices"}"#;
    shell.expect(
        "Delivery by the API server",
        &[age, "sluice_api_errors_total"],
        &[],
    );
    shell.expect(
        "Sluice",
        &["is a frontend", &slot, r#""healthy":true"#],
        &[],
    );
    client.assert_reaches(&frontend, &[&pod]);

    let wall = |hook| Table::new(NfFamily::INet, "wall").filter_chain(hook, NfChainPolicy::Drop);
    bed.a.netns.add_table(&wall(NfHook::Forward));
    client.assert_dropped(&frontend);
    shell.expect(
        "The firewall",
        &["table inet wall", "policy drop"],
        &["UNREPLIED"],
    );
    bed.a.netns.delete_table(&wall(NfHook::Forward));
    pod.netns.add_table(&wall(NfHook::Input));
    client.assert_dropped(&frontend);
    shell.expect(
        "The firewall",
        &[&format!("[UNREPLIED] src={ip}")],
        &["policy drop"],
    );

    agent.kill();
    shell.expect("Sluice", &[&slot, "Failed to connect"], &["healthy"]);
}
