//! What a process, or the kernel, takes of the machine.

use std::fs;

use sluice_integration::Process;

/// `USER_HZ`, the unit of times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
}

/// A line such as `VmRSS: 12 kB`, in bytes.
fn amount(text: &str, name: &str) -> f64 {
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    let number = line.and_then(|line| line.trim_matches([':', ' ', '\t', 'k', 'B']).parse().ok());
    1024.0 * number.unwrap_or_else(|| -> f64 { panic!("no {name} in {text}") })
}

/// It includes the program's own pages, which a container's working set would not.
pub fn resident(process: &Process) -> f64 {
    amount(&read(&format!("/proc/{}/status", process.id())), "VmRSS")
}

pub fn peak(process: &Process) -> f64 {
    amount(&read(&format!("/proc/{}/status", process.id())), "VmHWM")
}

/// The memory that the kernel has allocated for itself, on the whole machine.
pub fn kernel() -> f64 {
    let text = read("/proc/meminfo");
    let kinds = ["SUnreclaim", "VmallocUsed", "Percpu"];
    kinds.iter().map(|kind| amount(&text, kind)).sum()
}

/// One file of each thread. A thread may end while they are read.
fn of_threads(process: &Process, file: &str) -> impl Iterator<Item = String> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).expect("a running process");
    threads.filter_map(move |thread| fs::read_to_string(thread.ok()?.path().join(file)).ok())
}

pub fn has_thread(process: &Process, name: &str) -> bool {
    of_threads(process, "comm").any(|comm| comm.trim_end() == name)
}

/// Seconds on a CPU so far, with those of the children that have ended.
pub fn cpu(process: &Process) -> f64 {
    let stat = read(&format!("/proc/{}/stat", process.id()));
    let (_, fields) = stat.rsplit_once(") ").expect("a name in parentheses");
    let ticks = fields.split(' ').skip(11).take(4);
    let ticks: Vec<f64> = ticks.map(|field| field.parse().expect("ticks")).collect();
    let (own, children) = (ticks[0] + ticks[1], ticks[2] + ticks[3]);
    // Ticks are coarse. The scheduler's count is exact, but forgets threads that have ended.
    let nanoseconds = |line: String| line.split(' ').next()?.parse::<f64>().ok();
    let exact: f64 = of_threads(process, "schedstat")
        .filter_map(nanoseconds)
        .sum();
    (exact / 1e9).max(own / TICKS_PER_SECOND) + children / TICKS_PER_SECOND
}
