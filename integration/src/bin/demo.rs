//! Shows Sluice at work on one Service whose backends come and go.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{panic, thread};

use clap::Parser;
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::network::Commits;
use sluice_integration::traffic::Tally;
use sluice_integration::{
    Bed, Endpoint, Family, Launch, Metrics, Pod, Program, Protocol, Proxy, Service, Slice, Steady,
    Target, sandbox, wait_for,
};

/// Runs Sluice, an API server, four backends and a client in private network namespaces.
#[derive(Parser)]
struct Options {
    /// Leave the cluster running until Ctrl-C, and print how to look into it.
    #[arg(long)]
    keep: bool,
}

const SERVICE: &str = "web";
const BACKENDS: [&str; 4] = ["web-1", "web-2", "web-3", "web-4"];
const CONNECTIONS_PER_STEP: usize = 400;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    Unready,
    Terminating,
    Gone,
}

const STEPS: [(&str, [State; 4]); 9] = {
    use State::{Gone, Ready, Terminating, Unready};
    [
        ("four backends are ready", [Ready; 4]),
        ("web-2 turns unready", [Ready, Unready, Ready, Ready]),
        ("web-2 is ready again", [Ready; 4]),
        ("all terminate, still serving", [Terminating; 4]),
        ("all vanish", [Gone; 4]),
        ("web-1 returns", [Ready, Gone, Gone, Gone]),
        ("web-2 returns", [Ready, Ready, Gone, Gone]),
        ("web-3 returns", [Ready, Ready, Ready, Gone]),
        ("web-4 returns", [Ready; 4]),
    ]
};

struct Demo {
    agent: Arc<Proxy>,
    backends: [Pod; 4],
    client: Pod,
    target: Target,
    bed: Bed,
}

/// How long one change took to reach the kernel.
struct Latency {
    /// `None` if it was longer than the demo listens.
    from_write: Option<Duration>,
    in_agent: Duration,
}

fn main() -> ExitCode {
    let options = Options::parse();
    panic::set_hook(Box::new(|panic| {
        eprintln!("error: {}", panic.payload_as_str().unwrap_or("a panic"));
    }));
    sandbox::enter();

    let demo = Demo::start();
    let lost = demo.play();
    if options.keep {
        demo.explain_access();
        loop {
            thread::park();
        }
    }
    ExitCode::from(u8::from(lost > 0))
}

impl Demo {
    fn start() -> Self {
        println!("Starting etcd and an API server in private namespaces...");
        let bed = Bed::without_proxies();
        println!(
            "Starting Sluice on {}, four backends and a client...",
            bed.a.name
        );
        let service = bed.api.put_service(
            &Service::new(SERVICE)
                .single_stack(Family::V4)
                .failover("enabled"),
        );
        Self {
            agent: bed.start_proxy(&bed.a, &Launch::of(Program::Sluice)),
            backends: bed.a.pods(BACKENDS),
            client: bed.a.pod("client"),
            target: service.cluster_ip().target(Family::V4, Protocol::Tcp),
            bed,
        }
    }

    /// Returns the number of connections that failed although a backend was serving.
    fn play(&self) -> usize {
        println!(
            "\nThe client keeps opening connections to {}.\n",
            self.target.address
        );
        print_row(
            "EndpointSlice change",
            BACKENDS,
            "refused",
            ["API write", "in Sluice"],
        );
        let traffic = Steady::start(&self.client, &self.target.into());
        let (mut total, mut lost, mut was_serving) = (0, 0, false);
        for (title, states) in STEPS {
            let latency = self.change(states);
            // The connection that is under way may have begun before the change.
            traffic.wait_for_more(1);
            let during = traffic.take();
            traffic.wait_for_more(CONNECTIONS_PER_STEP);
            let after = traffic.take();
            report(title, &after, latency);

            let serving = states != [State::Gone; 4];
            total += during.total() + after.total();
            lost += if serving { after.failures() } else { 0 };
            lost += if serving && was_serving {
                during.failures()
            } else {
                0
            };
            was_serving = serving;
        }
        traffic.stop();
        for tally in self.fail_over() {
            total += tally.total();
            lost += tally.failures();
        }
        println!(
            "\n{total} connections; {lost} failed while a backend was serving.\n\
             API write: from sending the change to the API server until the kernel's commit.\n\
             in Sluice: from the watch event's arrival until the kernel's acknowledgement.\n\
             A dash: no slice has changed which backends serve.\n\
             Unannounced: the slice still lists web-3 as ready. The Service has failover enabled."
        );
        lost
    }

    /// A backend dies and comes back, and no slice says so.
    fn fail_over(&self) -> [Tally; 2] {
        let connect = |title| {
            let mut tally = Tally::default();
            for _ in 0..CONNECTIONS_PER_STEP {
                tally.record(self.target, self.client.attempt(self.target).outcome);
            }
            report(title, &tally, None);
            tally
        };
        self.backends[2].stop_listening();
        let dead = connect("web-3 dies, unannounced");
        self.backends[2].recover();
        self.agent
            .wait_for_metric("sluice_failover_suspended_endpoints", 0.0);
        [dead, connect("web-3 is back, unannounced")]
    }

    /// Writes the slice and waits for the agent. There is no latency if the kernel needed no change.
    fn change(&self, states: [State; 4]) -> Option<Latency> {
        let endpoints = self.backends.iter().zip(states);
        let slice = Slice::new(SERVICE, endpoints.filter_map(|(pod, state)| state.of(pod)));
        let before = self.agent.metrics();
        let commits = Commits::listen(&self.bed.a.netns);
        let (written, committed) = thread::scope(|scope| {
            let committed = scope.spawn(|| commits.first(Duration::from_secs(1)));
            let written = Instant::now();
            self.bed.api.put_slice_of(Family::V4, &slice);
            (written, committed.join().expect("the listener to end"))
        });

        let growth = |now: &Metrics, name| now.sum(name) - before.sum(name);
        let in_agent = wait_for("the agent to handle the change", || {
            let now = self.agent.metrics();
            if growth(&now, "sluice_apply_latency_seconds_count") > 0.0 {
                Ok(Some(growth(&now, "sluice_apply_latency_seconds_sum")))
            } else if growth(&now, "sluice_events_without_effect_total") > 0.0 {
                Ok(None)
            } else {
                Err("no new event in its metrics")
            }
        });
        in_agent.map(|seconds| Latency {
            from_write: committed.map(|committed| committed - written),
            in_agent: Duration::from_secs_f64(seconds),
        })
    }

    fn explain_access(&self) {
        let kubeconfig = self
            .bed
            .control
            .kubeconfig(User::Admin, ControlPlane::address());
        let kubectl = sandbox::program("kubectl");
        let kubectl = std::path::absolute(kubectl).expect("a path to kubectl");
        // A cache in the sandbox's own files, so that kubectl leaves nothing in the user's home.
        let cache = kubeconfig.with_file_name("cache");
        println!(
            "
The cluster is still running. In another terminal, as the same user:

  on_node() {{ {node} \"$@\"; }}
  on_client() {{ {client} \"$@\"; }}
  k() {{ on_node {kubectl} --kubeconfig={kubeconfig} --cache-dir={cache} \"$@\"; }}

  k get services,endpointslices
  k edit endpointslice {SERVICE}-ipv4
  on_node {nft} list table ip sluice
  on_node curl -s 127.0.0.1:{metrics}/metrics
  on_client bash -c 'exec 3<>/dev/tcp/{ip}/{port}; printf x >&3; head -c 5 <&3; echo'

Ctrl-C here removes everything.",
            node = self.bed.a.netns.nsenter(),
            client = self.client.netns.nsenter(),
            kubectl = kubectl.display(),
            kubeconfig = kubeconfig.display(),
            cache = cache.display(),
            nft = sandbox::program("nft").display(),
            metrics = Proxy::METRICS_PORT,
            ip = self.target.address.ip(),
            port = self.target.address.port(),
        );
    }
}

impl State {
    fn of(self, pod: &Pod) -> Option<Endpoint> {
        match self {
            Self::Ready => Some(pod.endpoint()),
            Self::Unready => Some(pod.endpoint().unready()),
            Self::Terminating => Some(pod.endpoint().draining()),
            Self::Gone => None,
        }
    }
}

fn report(title: &str, tally: &Tally, latency: Option<Latency>) {
    let share = |count: usize| match count {
        0 => ".".to_owned(),
        _ => format!("{:.0}%", 100.0 * count as f64 / tally.total() as f64),
    };
    let shares = BACKENDS.map(|name| share(tally.answered.get(name).copied().unwrap_or(0)));
    let refusals = tally
        .failed
        .iter()
        .filter(|((_, outcome), _)| outcome.is_refusal());
    let refused = share(refusals.map(|(_, count)| count).sum());
    let milliseconds = |time: Duration| format!("{:.2} ms", time.as_secs_f64() * 1e3);
    let times = match latency {
        Some(latency) => [
            latency
                .from_write
                .map_or("over 1 s".to_owned(), milliseconds),
            milliseconds(latency.in_agent),
        ],
        None => ["-", "-"].map(str::to_owned),
    };
    print_row(
        title,
        shares.each_ref().map(String::as_str),
        &refused,
        times.each_ref().map(String::as_str),
    );
}

fn print_row(title: &str, shares: [&str; 4], refused: &str, times: [&str; 2]) {
    let shares = shares.map(|share| format!("{share:>6}")).concat();
    let times = times.map(|time| format!("{time:>11}")).concat();
    println!("{title:<29}{shares}{refused:>8}{times}");
}
