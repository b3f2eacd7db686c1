//! The cluster suite: the real image and chart, under real kubelets and controllers.

mod chart;
mod drill;
mod failover;
mod migrate;
mod operations;
mod plugin;
mod services;

use std::process::ExitCode;
use std::sync::{OnceLock, PoisonError, RwLock};

use libtest_mimic::{Arguments, Trial};
use sluice_integration::cluster::{self, Cluster};

/// Pairs tests with their names. One that is left out is dead code, which the lints refuse.
macro_rules! named {
    ($module:ident: $($test:ident),+ $(,)?) => {
        [$((concat!(stringify!($module), "::", stringify!($test)), $module::$test as _)),+]
    };
}

type Test = (&'static str, fn(&Cluster));

/// These need Helm and no cluster.
const OFFLINE: &[(&str, fn())] = &named![chart:
    the_plain_manifests_are_the_chart_with_its_defaults,
    the_agent_has_one_capability_and_no_host_port,
    an_existing_configuration_keeps_all_that_can_work,
    pods_must_be_recognisable_unless_the_file_exists_already,
    a_rollout_of_several_nodes_needs_no_timer_of_the_controller,
    max_unavailable_takes_the_place_of_the_surge,
    failover_is_a_flag_only_if_it_is_on,
    mistaken_values_are_refused,
];

/// These keep to a namespace each, and run side by side.
const SHARED: &[Test] = &named![services:
    an_unready_pod_gets_no_connections_until_it_recovers,
    routing_follows_scaling_over_slices_and_a_new_selector,
    terminating_pods_keep_connections_and_are_the_last_resort,
    a_load_balancer_refuses_until_pods_turn_ready,
    a_rolling_update_fails_no_request,
    pods_reach_the_api_server_through_its_service,
    both_latency_metrics_move,
    the_preflight_passes_with_the_charts_role_and_a_hosts_file,
    the_api_server_accepts_the_plain_manifests,
];

const PLUGIN_SHARED: &[Test] = &named![plugin:
    trace_follows_a_probe_and_a_deletion_to_each_kernel,
    wait_follows_a_pod_in_and_out_and_until_it_is_drained,
    explain_says_who_gets_traffic_and_why,
    trace_flags_an_exit_while_routed,
    a_frozen_pod_is_named_with_its_pile_and_its_probe,
    trace_tells_of_a_frozen_pod_from_its_first_failed_probe,
    top_counts_each_connection_and_names_who_is_refused,
    explain_goes_from_an_address_a_pod_or_a_namespace,
    a_bundle_lists_what_it_holds_and_has_no_secret,
    the_charts_roles_are_enough_and_a_missing_one_is_named,
    ping_times_each_node_and_removes_what_it_made,
    status_has_a_row_for_each_node,
    kubectl_finds_the_plugin_and_completes_its_arguments,
];

const DRILL: &[Test] = &named![drill:
    exiting_at_once_fails_and_the_advised_delay_leaves_only_cut_requests,
    ctrl_c_and_a_crash_leave_the_deployment_as_it_was,
    a_sample_that_drains_passes,
    a_url_passes_only_if_it_leads_to_the_deployment,
    ignoring_the_signal_shows_a_forced_exit,
    slow_routing_makes_a_short_delay_fail,
    failover_saves_what_slow_routing_would_cost,
    one_replica_without_surge_has_no_endpoint,
    errors_pause_the_rollout_until_the_clean_up,
    a_stalled_rollout_without_surge_stops_safely,
    nothing_is_changed_without_consent_or_reason,
];

/// These have the cluster to themselves, and leave it as they found it.
const EXCLUSIVE: &[Test] = &named![operations:
    endpoints_outlast_the_slice_controller,
    an_upgrade_and_its_rollback_fail_no_request,
    a_broken_upgrade_stalls_and_fails_no_request,
    an_upgrade_that_would_close_the_node_ports_stalls_and_says_so,
    a_canary_goes_back_to_kube_proxy_and_returns,
    uninstalling_hands_every_node_to_kube_proxy,
    the_script_removes_rules_that_nobody_took_over,
];

const PLUGIN_EXCLUSIVE: &[Test] = &named![plugin:
    explain_and_wait_see_slices_that_lag,
    trace_tells_of_a_rollout_of_the_agents_and_goes_on,
];

const MIGRATION: &[Test] = &named![migrate: there_and_back_fails_no_request];

/// These take minutes each. They count as ignored, and `cargo xtask cluster` includes them.
const LENGTHY_MIGRATIONS: &[Test] = &named![migrate:
    a_run_goes_on_after_an_interruption_at_each_step,
    a_later_run_takes_over_from_an_earlier_one,
    going_back_without_checks_leaves_the_clean_up_to_a_later_run,
    an_image_that_cannot_be_pulled_changes_nothing,
    a_path_that_breaks_puts_the_node_back,
    a_loss_stops_the_run_and_is_named,
    going_back_needs_no_working_agent_and_no_running_kube_proxy,
];

const LENGTHY_UPGRADES: &[Test] = &named![operations: an_upgrade_without_a_surge_fails_no_request];

/// Only kind has CoreDNS, and kubeadm's own kube-proxy, whose image holds iptables.
const IN_KIND: &[Test] = &[
    named![failover: a_lost_node_costs_no_connection_and_lookups_recover][0],
    named![failover: a_lost_node_is_named_before_and_after_its_controller_acts][0],
    named![migrate: there_and_back_in_iptables_mode][0],
];

static CLUSTER: OnceLock<&Cluster> = OnceLock::new();
static TURNS: RwLock<()> = RwLock::new(());

fn trial(&(name, test): &Test, exclusive: bool) -> Trial {
    let run = move || {
        let cluster = CLUSTER.get().ok_or("run `cargo xtask cluster`")?;
        let _alone = exclusive.then(|| TURNS.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!exclusive).then(|| TURNS.read().unwrap_or_else(PoisonError::into_inner));
        if TURNS.is_poisoned() {
            return Err("an earlier test failed halfway through changing the cluster".into());
        }
        let _logs = cluster.sluice().logs_on_failure();
        test(cluster);
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!cluster::is_prepared())
}

fn main() -> ExitCode {
    cluster::run_node_if_asked();
    let mut arguments = Arguments::from_args();
    // They mostly wait. With more threads, an exclusive test could get in between the shared ones.
    arguments.test_threads.get_or_insert(SHARED.len());
    let shared = DRILL
        .iter()
        .chain(SHARED)
        .chain(PLUGIN_SHARED)
        .map(|test| trial(test, false));
    let exclusive = PLUGIN_EXCLUSIVE
        .iter()
        .chain(EXCLUSIVE)
        .chain(MIGRATION)
        .map(|test| trial(test, true));
    let in_kind = if cluster::is_in_kind() { IN_KIND } else { &[] };
    let lengthy = in_kind
        .iter()
        .chain(LENGTHY_UPGRADES)
        .chain(LENGTHY_MIGRATIONS);
    let lengthy = lengthy.map(|test| trial(test, true).with_ignored_flag(true));
    let mut trials: Vec<_> = shared.chain(exclusive).chain(lengthy).collect();
    let wanted = !arguments.list && trials.iter().any(|t| !arguments.is_filtered_out(t));
    let offline = OFFLINE.iter().map(|&(name, test)| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    });
    trials.splice(..0, offline);

    let run = || libtest_mimic::run(&arguments, trials).exit_code();
    if !wanted {
        return run();
    }
    if !cluster::is_prepared() {
        eprintln!("The tests that need a cluster are NOT RUN here: see `cargo xtask cluster`.");
        return run();
    }
    cluster::with_cluster(|cluster| {
        CLUSTER.get_or_init(|| cluster);
        run()
    })
}
