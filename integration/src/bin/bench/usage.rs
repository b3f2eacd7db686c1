//! What a process, or the kernel, takes of the machine.

use procfs::{Current, Meminfo};
use sluice_integration::Process;

/// In bytes. It includes the program's own pages, which a container's working set would not.
pub fn resident(process: &Process) -> f64 {
    1024.0 * process.memory_kib(|status| status.vmrss) as f64
}

pub fn peak(process: &Process) -> f64 {
    1024.0 * process.memory_kib(|status| status.vmhwm) as f64
}

/// Lets [`peak`] begin again at what is resident now.
pub fn forget_peak(process: &Process) {
    let file = format!("/proc/{}/clear_refs", process.id());
    std::fs::write(file, "5").expect("reset the peak");
}

/// The memory that the kernel has allocated for itself, on the whole machine.
pub fn kernel() -> f64 {
    let memory = Meminfo::current().expect("read /proc/meminfo");
    let slabs = memory.s_unreclaim.expect("SUnreclaim");
    let per_cpu = memory.per_cpu.expect("Percpu");
    (slabs + memory.vmalloc_used + per_cpu) as f64
}

/// Whether a thread is at work, and not asleep until there is some.
pub fn is_working(process: &Process, name: &str) -> bool {
    let mut threads = process.threads().into_iter();
    threads.any(|thread| thread.comm == name && thread.state != 'S')
}

/// Seconds on a CPU so far, with those of the children that have ended.
pub fn cpu(process: &Process) -> f64 {
    let stat = process.proc().stat().expect("read statistics");
    let children = (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64;
    // Ticks are coarse. The scheduler's count is exact, but forgets threads that have ended.
    let threads = process.proc().tasks().expect("list the threads");
    let threads = threads.filter_map(|thread| thread.ok()?.schedstat().ok());
    let nanoseconds: u64 = threads.map(|thread| thread.sum_exec_runtime).sum();
    let own = process.processor_time().as_secs_f64();
    own.max(nanoseconds as f64 / 1e9) + children
}
