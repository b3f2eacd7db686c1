use std::time::{Duration, Instant};

use itertools::Itertools;
use sluice_proto::iptables::{Chain, Match, TCP, state};

use super::*;

const MARK: u32 = 0x4000;
const PORT: u16 = 32000;

/// Reads lines such as `FORWARD: new tcp ACCEPT`. `FORWARD drops` gives a policy.
fn table(lines: &str) -> Table {
    let mut table = Table::from([(FORWARD, Chain::default()), (INPUT, Chain::default())]);
    for (line, handle) in lines.split(';').map(str::trim).zip(1..) {
        let Some((chain, words)) = line.split_once(": ") else {
            let chain = line.strip_suffix(" drops").expect("a policy");
            table.entry(name(chain)).or_default().drops = true;
            continue;
        };
        let mut words = words.split(' ');
        let target = match words.next_back().expect("a target") {
            "ACCEPT" => Target::Accept,
            "DROP" => Target::Drop,
            "RETURN" => Target::Return,
            "LOG" => Target::Continue,
            "NFQUEUE" => Target::Queue,
            chain => Target::Jump(name(chain)),
        };
        let matches = words.map(condition).collect();
        let rules = &mut table.entry(name(chain)).or_default().rules;
        rules.push(Rule {
            handle,
            matches,
            target,
        });
    }
    table
}

fn name(text: &str) -> Name {
    text.to_owned().into()
}

fn condition(word: &str) -> Match {
    let pods = "10.244.0.0/16".parse().unwrap();
    match word {
        "new" => Match::State(state::NEW),
        "invalid" => Match::State(1),
        "dnat" => Match::State(state::DNAT),
        "established" => Match::State(state::ESTABLISHED | state::RELATED),
        "marked" => Accepted::Marked(MARK).matches().remove(0),
        "tcp" => Match::Protocol(TCP),
        "udp" => Match::Protocol(17),
        "ssh" => Match::DestinationPorts(vec![22..=22]),
        "node-ports" => Match::DestinationPorts(vec![30000..=32767]),
        "eth0" | "veth1" => Match::InputInterface(word.into()),
        "not-lo" => Match::OtherInputInterface,
        "not-established" => Match::OtherState(state::ESTABLISHED | state::RELATED),
        "syn" => Match::Syn,
        "from-pods" => Match::Source(pods),
        "to-pods" => Match::Destination(pods),
        "some" => Match::Other,
        _ => panic!("no such match: {word}"),
    }
}

/// Where the jump goes: before the rule on this line, counted from 1.
fn placement(opening: &Opening, lines: &str) -> String {
    let table = table(lines);
    if !opening.is_needed(&table) {
        return "needless".to_owned();
    }
    if opening.hindered_in(&table).is_some() {
        return "hindered".to_owned();
    }
    let edits = opening.add_to(&table);
    let jump = edits.iter().find_map(|edit| match edit {
        Edit::Jump { before, .. } => Some(*before),
        _ => None,
    });
    match jump {
        None => "stays".to_owned(),
        Some(None) => "last".to_owned(),
        Some(Some(line)) => format!("before {line}"),
    }
}

#[test]
fn the_forward_jump_goes_behind_policies_and_ahead_of_defaults() {
    #[rustfmt::skip]
    let cases = [
        ("FORWARD drops", "last"),
        ("FORWARD: established ACCEPT; FORWARD: DROP; FORWARD: POLICY", "before 2"),
        ("FORWARD: new DROP", "before 1"),
        ("FORWARD: SITE; SITE: from-pods ACCEPT; SITE: DROP", "before 1"),
        ("FORWARD: POLICY; FORWARD: eth0 DROP", "before 2"),
        ("FORWARD: eth0 DROP; FORWARD: POLICY; POLICY: some DROP", "hindered"),
        ("FORWARD: eth0 DROP; FORWARD: FLANNEL; FLANNEL: to-pods ACCEPT", "before 1"),
        ("FORWARD: eth0 DROP; FORWARD: invalid DROP", "before 1"),
        ("FORWARD: tcp DROP; FORWARD: udp DROP", "before 1"),
        ("FORWARD: not-established DROP", "before 1"),
        ("FORWARD: eth0 PUBLIC; PUBLIC: some ACCEPT; PUBLIC: DROP", "before 1"),
        // One pod is cut off.
        ("FORWARD: veth1 DROP", "needless"),
        ("FORWARD drops; FORWARD: veth1 DROP; FORWARD: SLUICE-FORWARD", "stays"),
        // Nothing drops by default.
        ("INPUT drops", "needless"),
        ("FORWARD: invalid DROP; FORWARD: to-pods DROP", "needless"),
        ("FORWARD: POLICY; POLICY: some RETURN; POLICY: DROP", "needless"),
        ("FORWARD: POLICY; POLICY: eth0 POD; POD: DROP", "needless"),
        ("FORWARD drops; FORWARD: dnat ACCEPT", "needless"),
        ("FORWARD drops; FORWARD: marked ACCEPT; FORWARD: established ACCEPT", "needless"),
        // Half an opening is none, and kube-proxy's goes with the next reboot.
        ("FORWARD drops; FORWARD: marked ACCEPT", "last"),
        ("FORWARD drops; FORWARD: KUBE-FORWARD; KUBE-FORWARD: dnat ACCEPT", "last"),
        // ufw
        ("FORWARD drops; FORWARD: POLICY; FORWARD: ufw-before; FORWARD: ufw-reject", "before 3"),
        ("FORWARD drops; FORWARD: ufw-before; FORWARD: POLICY", "last"),
        ("FORWARD: ufw-before; FORWARD: ufw-reject; ufw-reject: DROP", "before 1"),
        ("FORWARD: ufw-before; ufw-before: ufw-user; ufw-user: eth0 DROP", "before 1"),
        // A jump that is there already.
        ("FORWARD drops; FORWARD: SLUICE-FORWARD; FORWARD: some ACCEPT; FORWARD: LOG", "stays"),
        ("FORWARD drops; FORWARD: SLUICE-FORWARD; FORWARD: POLICY", "last"),
        ("FORWARD drops; FORWARD: SLUICE-FORWARD; FORWARD: to-pods DROP", "last"),
        ("FORWARD drops; FORWARD: SLUICE-FORWARD; FORWARD: some NFQUEUE", "last"),
        ("FORWARD drops; FORWARD: SLUICE-FORWARD; FORWARD: SLUICE-FORWARD", "last"),
        ("FORWARD drops; FORWARD: some SLUICE-FORWARD", "last"),
        ("FORWARD: DROP; FORWARD: SLUICE-FORWARD", "before 1"),
        // The kernel would refuse this loop.
        ("FORWARD drops; FORWARD: LOOP; LOOP: LOOP", "last"),
    ];
    for (lines, expected) in cases {
        assert_eq!(
            placement(&Opening::forward(MARK), lines),
            expected,
            "{lines}"
        );
    }
}

#[test]
fn health_checks_are_opened_where_input_would_drop_them() {
    #[rustfmt::skip]
    let cases = [
        ("INPUT drops; INPUT: established ACCEPT; INPUT: tcp ssh ACCEPT", "last"),
        ("INPUT: tcp ssh ACCEPT; INPUT: tcp DROP", "before 2"),
        ("INPUT: eth0 tcp node-ports DROP", "before 1"),
        ("INPUT: ufw-not-local; ufw-not-local: some RETURN; ufw-not-local: DROP", "needless"),
        ("INPUT: not-lo DROP", "before 1"),
        ("INPUT: tcp syn DROP", "before 1"),
        ("INPUT drops; INPUT: udp node-ports ACCEPT", "last"),
        ("INPUT drops; INPUT: tcp node-ports ACCEPT", "needless"),
        ("INPUT: udp DROP; INPUT: tcp ssh DROP; FORWARD drops", "needless"),
    ];
    for (lines, expected) in cases {
        let opening = Opening::health_checks(&[PORT].into());
        assert_eq!(placement(&opening, lines), expected, "{lines}");
    }
}

#[test]
fn a_firewall_that_accepts_only_pods_is_told_apart() {
    let obstacle = |lines| {
        let pods = "10.244.0.0/16".parse().ok();
        Obstacle::to_forwarding(&table(lines), &FORWARD, MARK, pods)
    };
    let from_pods = "FORWARD drops; FORWARD: from-pods ACCEPT";
    assert_eq!(obstacle(from_pods), Some(Obstacle::Forwarding));
    let flannel = "FORWARD drops; FORWARD: from-pods ACCEPT; FORWARD: to-pods ACCEPT";
    assert_eq!(obstacle(flannel), Some(Obstacle::ForwardingToHosts));
    assert_eq!(obstacle("FORWARD drops; FORWARD: dnat ACCEPT"), None);
}

const OPEN: &str = "FORWARD: SLUICE-FORWARD; SLUICE-FORWARD: marked ACCEPT; \
                    SLUICE-FORWARD: established ACCEPT";

#[test]
fn a_chain_outlasts_a_reload_and_goes_with_the_firewall() {
    let mut keeper = Keeper::default();
    let start = Instant::now();
    let mut plan = |lines: &str, seconds| {
        let now = start + Duration::from_secs(seconds);
        keeper.plan(&table(lines), Some(MARK), Some(&BTreeSet::new()), now)
    };
    let closed = format!("{OPEN}; FORWARD drops");
    assert_eq!(plan("INPUT drops", 0), []);
    for (lines, seconds) in [(&*closed, 20), (OPEN, 21), (&closed, 22), (OPEN, 40)] {
        assert_eq!(plan(lines, seconds), [], "after {seconds} s");
    }
    let removal = [Edit::DeleteRule(FORWARD, 1), Edit::DeleteChain(OUR_FORWARD)];
    assert_eq!(plan(OPEN, 50), removal);
}

#[test]
fn an_earlier_runs_ports_stay_open_until_the_lists_are_in() {
    let lines = "INPUT drops; INPUT: SLUICE-INPUT; SLUICE-INPUT: tcp ssh ACCEPT";
    let plan = |mark, ports| Keeper::default().plan(&table(lines), mark, ports, Instant::now());
    assert_eq!(plan(Some(MARK), None), []);
    let ports = [PORT].into();
    let last = plan(Some(MARK), Some(&ports)).into_iter().tail(2);
    let rewritten = [
        Edit::FlushChain(OUR_INPUT),
        Edit::Accept(OUR_INPUT, Accepted::TcpPort(PORT)),
    ];
    assert_eq!(last.collect_vec(), rewritten);
    let removal = [Edit::DeleteRule(INPUT, 2), Edit::DeleteChain(OUR_INPUT)];
    assert_eq!(plan(None, None), removal);
}
