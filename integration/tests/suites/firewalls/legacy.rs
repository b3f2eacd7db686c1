//! Firewalls that Sluice can read and cannot write to.

use sluice_integration::{
    Bed, Family, Finished, Launch, Program, Steady, eventually, plan, sandbox,
};

use super::{Services, close_input, in_mode, iptables, sluice, wait_for_rule};

tests![
    the_check_fails_until_the_firewall_is_mended,
    the_node_stays_with_kube_proxy_until_the_firewall_is_mended,
    a_table_of_nftables_is_reported_until_it_accepts,
    a_default_drop_is_recognised_however_it_is_written,
    a_drop_ahead_of_a_policy_fails_the_check_until_it_is_moved,
];

const LEGACY: &str = "-legacy";

fn check(bed: &Bed, launch: Launch) -> Finished {
    bed.run_proxy(&bed.a, &launch.flag("--check"))
}

/// Runs each command that stands between backticks in the advice.
fn follow(bed: &Bed, advice: &str) {
    for command in advice.split('`').skip(1).step_by(2) {
        let words: Vec<_> = command.split(' ').collect();
        bed.a.netns.run(words[0], &words[1..], "");
    }
}

fn the_check_fails_until_the_firewall_is_mended() {
    let bed = Bed::without_proxies();
    let services = Services::create(&bed);
    for rule in ["-N SITE", "-A SITE -j REJECT", "-A FORWARD -g SITE"] {
        iptables(&bed.a, LEGACY, rule);
    }
    let rejected = check(&bed, sluice());
    assert_eq!(rejected.status.code(), Some(1), "{rejected:?}");

    // As flannel does, which leaves out only endpoints that are no pods.
    for (program, family) in [
        ("iptables-legacy", Family::V4),
        ("ip6tables-legacy", Family::V6),
    ] {
        for side in ["-s", "-d"] {
            let rule = ["-I", "SITE", side, &plan::PODS.cidr(family), "-j", "ACCEPT"];
            bed.a.netns.run(program, &rule, "");
        }
    }
    let nearly = check(&bed, sluice());
    assert!(nearly.status.success(), "{nearly:?}");
    assert!(nearly.output.contains("no pods"), "{nearly:?}");

    iptables(&bed.a, LEGACY, "-F");
    iptables(&bed.a, LEGACY, "-P FORWARD DROP");
    close_input(&bed.a, LEGACY);
    let broken = check(&bed, sluice());
    assert_eq!(broken.status.code(), Some(1), "{broken:?}");
    let port = services.local.health_check_port();
    assert!(
        broken
            .output
            .contains(&format!("healthCheckNodePort {port}"))
    );

    follow(&bed, &broken.output);
    let mended = check(&bed, sluice());
    assert!(mended.output.contains("Nothing stands"), "{mended:?}");
    bed.start_proxy(&bed.a, &sluice());
    services.assert_served(&bed);
    services.assert_probed(&bed);

    let range = "-R INPUT 1 -p tcp -m multiport --dports 22,30000:32767 -j ACCEPT";
    iptables(&bed.a, LEGACY, range);
    let by_range = check(&bed, sluice());
    assert!(by_range.output.contains("Nothing stands"), "{by_range:?}");
}

/// kube-proxy with the legacy back end, which its image chooses on such a node.
pub fn with_legacy_iptables(kube_proxy: Launch, folder: &std::path::Path) -> Launch {
    let program = sandbox::program("xtables-legacy-multi");
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            let link = folder.join(format!("{family}{suffix}"));
            std::os::unix::fs::symlink(&program, link).expect("create a link");
        }
    }
    let path = format!("PATH={}:/usr/sbin:/sbin:/bin", folder.display());
    kube_proxy.under(&["env", &path])
}

fn the_node_stays_with_kube_proxy_until_the_firewall_is_mended() {
    let bed = Bed::without_proxies();
    let folder = sandbox::directory();
    iptables(&bed.a, LEGACY, "-P FORWARD DROP");
    close_input(&bed.a, LEGACY);
    let old = with_legacy_iptables(in_mode(Program::KubeProxy, "iptables"), folder.path());
    let kube_proxy = bed.start_proxy(&bed.a, &old);
    let services = Services::create(&bed);
    services.assert_served(&bed);
    let traffic = Steady::start(&bed.outside, &services.web.external(&bed.a));

    // kube-proxy's own accepts mend nothing, since they end with the next reboot.
    let broken = check(&bed, sluice());
    assert_eq!(broken.status.code(), Some(1), "{broken:?}");
    let socket = format!("--probe-socket={}/probe", folder.path().display());
    let agent = bed.spawn_proxy(&bed.a, &sluice().flag(&socket));
    for program in ["iptables-legacy", "ip6tables-legacy"] {
        for chain in ["FORWARD", "INPUT"] {
            agent.wait_for_line(&["leaving this node to kube-proxy", program, chain]);
        }
    }
    let advice = agent.log();
    let passes = |probe| {
        let launch = sluice().flag(&socket).flag(probe);
        bed.run_proxy(&bed.a, &launch).status.success()
    };
    eventually("the agent to be alive", || passes("--probe=live"));
    assert!(!passes("--probe=ready"));
    assert_eq!(bed.a.netns.nft("list tables"), "");

    follow(&bed, &advice);
    eventually("the agent to be ready", || passes("--probe=ready"));
    kube_proxy.terminate();
    let cleaned = bed.run_proxy(&bed.a, &old.flag("--cleanup"));
    assert!(cleaned.status.success(), "{cleaned:?}");
    services.assert_probed(&bed);
    traffic.wait_for_more(100);
    traffic.stop().assert_no_failures();
}

/// kube-proxy adds nothing to such a table either.
fn a_table_of_nftables_is_reported_until_it_accepts() {
    const ADVICE: &str = "ct status dnat accept";
    let bed = Bed::without_proxies();
    for table in ["ip site", "inet filter"] {
        let chain = "chain pass { type filter hook forward priority 0; policy drop; }";
        bed.a.netns.nft(&format!("table {table} {{ {chain}; }}"));
        let broken = check(&bed, sluice());
        assert_eq!(broken.output.matches(ADVICE).count(), 1, "{broken:?}");
        bed.a.netns.nft(&format!("add rule {table} pass {ADVICE}"));
        let mended = check(&bed, sluice());
        assert!(mended.output.contains("Nothing stands"), "{mended:?}");
    }
}

fn a_default_drop_is_recognised_however_it_is_written() {
    let bed = Bed::without_proxies();
    let services = Services::create(&bed);
    let closed = format!("healthCheckNodePort {}", services.local.health_check_port());
    for rule in [
        "-A INPUT ! -i lo -j DROP",
        "-A INPUT -i eth+ -j PUBLIC",
        "-A INPUT -p tcp --syn -j REJECT",
        "-A INPUT -p tcp --syn --dport 30000:32767 -j DROP",
        "-A INPUT -m conntrack ! --ctstate ESTABLISHED,RELATED -j DROP",
    ] {
        for back_end in ["", LEGACY] {
            close_input(&bed.a, back_end);
            for command in ["-P INPUT ACCEPT", "-N PUBLIC", "-A PUBLIC -j DROP", rule] {
                iptables(&bed.a, back_end, command);
            }
            if back_end == LEGACY {
                let broken = check(&bed, sluice());
                assert!(broken.output.contains(&closed), "{rule}: {broken:?}");
            } else {
                let agent = bed.start_proxy(&bed.a, &sluice());
                wait_for_rule(&bed.a, "-A INPUT -j SLUICE-INPUT");
                services.assert_probed(&bed);
                agent.terminate();
            }
            iptables(&bed.a, back_end, "-F");
            iptables(&bed.a, back_end, "-X");
        }
    }
}

fn a_drop_ahead_of_a_policy_fails_the_check_until_it_is_moved() {
    let bed = Bed::without_proxies();
    iptables(&bed.a, "", "-A FORWARD -i eth+ -j DROP");
    iptables(&bed.a, "", "-A FORWARD -p tcp --dport 25 -j DROP");
    let broken = check(&bed, sluice());
    assert_eq!(broken.status.code(), Some(1), "{broken:?}");
    assert!(broken.output.contains("end of FORWARD"), "{broken:?}");
    iptables(&bed.a, "", "-D FORWARD 1");
    iptables(&bed.a, "", "-A FORWARD -i eth+ -j DROP");
    let mended = check(&bed, sluice());
    assert!(mended.output.contains("Nothing stands"), "{mended:?}");
}
