//! Completion, in the protocol by which kubectl asks its plugins. That serves every shell of kubectl's.

use std::io::{self, Write};
use std::time::Duration;

use clap::{Arg, Command, FromArgMatches};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use crate::cluster::{Cluster, Kind, Selection};
use crate::error::{Error, Result, Verdict};
use crate::options::{self, Global};

const SCRIPT: &str = r#"#!/bin/sh
# Put this on PATH as an executable named kubectl_complete-sluice.
exec kubectl-sluice __complete -- "$@"
"#;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The words so far. The last one is being typed, and may be empty
    #[arg(last = true)]
    words: Vec<String>,
}

/// What may come next.
#[derive(Debug, PartialEq)]
enum Wanted {
    Words(Vec<String>),
    Files,
    Namespaces,
    Nodes,
    Services,
    Pods,
    Deployments,
}

pub fn print_script() -> Result<Verdict> {
    print(SCRIPT)
}

/// `root` describes the whole command line.
pub async fn run(root: Command, Options { words }: Options) -> Result<Verdict> {
    let (typed, before) = words.split_last().map_or(("", &[][..]), |(a, b)| (a, b));
    let (wanted, stem) = wanted(root.clone(), before, typed);
    // Cobra's directives: 0 lets the shell offer files, and 4 does not.
    let directive = if wanted == Wanted::Files { 0 } else { 4 };
    // A shell has no place for an error, so without the cluster there are simply no names.
    let choices = tokio::time::timeout(PATIENCE, choices(&root, wanted, before)).await;
    let choices = choices.ok().flatten().unwrap_or_default();
    let lines = choices.iter().filter(|choice| choice.starts_with(stem));
    let lines: String = lines.map(|choice| format!("{choice}\n")).collect();
    print(&format!("{lines}:{directive}\n"))
}

fn print(text: &str) -> Result<Verdict> {
    let written = io::stdout().write_all(text.as_bytes());
    written.map(|()| Verdict::Pass).map_err(Error::Output)
}

/// Also returns the part of `typed` that a choice must begin with.
fn wanted<'a>(mut root: Command, before: &[String], typed: &'a str) -> (Wanted, &'a str) {
    root.build();
    let (mut command, mut open, mut operands) = (&root, None, 0);
    for word in before {
        if open.take().is_some() {
            continue;
        }
        match command.find_subcommand(word) {
            _ if word.starts_with('-') => {
                open = flag_with_value(command, word).filter(|flag| !flag.is_require_equals_set());
            }
            Some(inner) => command = inner,
            None => operands += 1,
        }
    }
    let joined = typed.split_once('=').filter(|_| open.is_none());
    let joined = joined.and_then(|(flag, stem)| Some((flag_with_value(command, flag)?, stem)));
    if let Some((argument, stem)) = joined.or(open.map(|argument| (argument, typed))) {
        return (values(argument), stem);
    }
    if typed.starts_with('-') {
        let flags = command.get_arguments().filter_map(Arg::get_long);
        let flags = flags.map(|flag| format!("--{flag}"));
        return (Wanted::Words(flags.collect()), typed);
    }
    let inner = command.get_subcommands().filter(|c| !c.is_hide_set());
    let inner = Wanted::Words(inner.map(|c| c.get_name().to_owned()).collect());
    let operand = command.get_positionals().nth(operands);
    (operand.map_or(inner, values), typed)
}

fn flag_with_value<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|argument| {
        let long = argument.get_long().map(|name| format!("--{name}"));
        let short = argument.get_short().map(|letter| format!("-{letter}"));
        argument.get_action().takes_values() && long.iter().chain(&short).any(|flag| flag == word)
    })
}

fn values(argument: &Arg) -> Wanted {
    match argument.get_id().as_str() {
        "kubeconfig" | "cacert" | "receipt" | "show" | "file" => Wanted::Files,
        "certificate_authority" | "client_certificate" | "client_key" => Wanted::Files,
        "namespace" | "agent_namespace" => Wanted::Namespaces,
        "node" => Wanted::Nodes,
        "service" | "subject" => Wanted::Services,
        "pod" => Wanted::Pods,
        "deployment" => Wanted::Deployments,
        _ => {
            let values = argument.get_possible_values();
            Wanted::Words(values.iter().map(|v| v.get_name().to_owned()).collect())
        }
    }
}

async fn choices(root: &Command, wanted: Wanted, before: &[String]) -> Option<Vec<String>> {
    let connect = async || Cluster::connect(&global(root, before)?).await.ok();
    match wanted {
        Wanted::Words(words) => Some(words),
        Wanted::Files => None,
        Wanted::Namespaces => names::<Namespace>(connect().await?, None).await,
        Wanted::Nodes => names::<Node>(connect().await?, None).await,
        Wanted::Services => names::<Service>(connect().await?, Some("svc/")).await,
        Wanted::Pods => names::<Pod>(connect().await?, Some("pod/")).await,
        Wanted::Deployments => names::<Deployment>(connect().await?, Some("deploy/")).await,
    }
}

/// The flags of an unfinished line. They say which cluster may be asked.
fn global(root: &Command, before: &[String]) -> Option<Global> {
    let parse = |words: &[String]| {
        let lenient = |command: Command| command.mut_args(|a| a.required(false));
        let root = root.clone().mut_subcommands(lenient);
        let root = root
            .subcommand_required(false)
            .arg_required_else_help(false);
        let matches = root.no_binary_name(true).try_get_matches_from(words);
        Global::from_arg_matches(&matches.ok()?).ok()
    };
    // The last word may be a flag whose value is being typed.
    let is_flag = |word: &String| word.starts_with('-') && !word.contains('=');
    let shorter = before.split_last().filter(|(last, _)| is_flag(last));
    parse(before).or_else(|| parse(shorter?.1))
}

/// Only the kinds that are in a namespace have a prefix.
async fn names<K: Kind>(cluster: Cluster, prefix: Option<&str>) -> Option<Vec<String>> {
    let selection = prefix.map_or_else(Selection::default, |_| cluster.here());
    let objects = cluster.list::<PartialObjectMeta<K>>(&selection).await;
    let names = objects.ok()?.into_iter().map(|object| object.name_any());
    let names = names.filter(|name| options::name(name).is_ok());
    let prefix = prefix.unwrap_or_default();
    Some(names.map(|name| format!("{prefix}{name}")).collect())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::commands::Invocation;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn each_place_on_the_line_has_its_choices() {
        for (line, expected) in [
            ("ex", "explain"),
            ("_", ""),
            ("-n status w", "wait"),
            ("explain ", "Services"),
            ("explain --all -n shop svc/w", "Services"),
            ("explain svc/web ", ""),
            ("wait --for=routed ", "Pods"),
            ("drill --yes ", "Deployments"),
            ("drill --sample ", "Deployments"),
            ("drill --sample=d", "drain"),
            ("wait --for ", "routed unrouted drained"),
            ("wait --for=u", "unrouted"),
            ("status --no", "--node --node-selector"),
            ("status --node ", "Nodes"),
            ("status -o j", "json"),
            ("--kubeconfig ", "Files"),
        ] {
            let words = words(line);
            let (typed, before) = words.split_last().unwrap();
            let seen = match wanted(Invocation::command(), before, typed) {
                (Wanted::Words(mut words), stem) => {
                    words.retain(|word| word.starts_with(stem));
                    words.join(" ")
                }
                (other, _) => format!("{other:?}"),
            };
            assert_eq!(seen, expected, "{line}");
        }
    }

    #[test]
    fn no_cluster_is_asked_but_the_one_on_the_line() {
        for (line, expected) in [
            ("wait --context c", Some(Some("c"))),
            ("--context=c explain -n", Some(Some("c"))),
            ("explain", Some(None)),
            ("--mistake --context=c explain", None),
        ] {
            let context = global(&Invocation::command(), &words(line))
                .map(|global| global.connection.context);
            assert_eq!(context.as_ref().map(Option::as_deref), expected, "{line}");
        }
    }
}
