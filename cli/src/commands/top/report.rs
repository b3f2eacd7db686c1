//! What `top` prints.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::Client;

use super::clients::Sender;
use crate::cluster::service::Service;
use crate::cluster::slice::Slice;
use crate::error::Result;
use crate::fleet::admin::Scope;
use crate::fleet::traffic::{ServiceSum, Sum, Totals};
use crate::summary::{Group, Remark, count, remarks};
use crate::terminal::{Page, Report, Span, Tone};

const CONNECTIONS: [&str; 5] = ["NEW/S", "NEW", "OPEN", "UNANSWERED", "ABANDONED"];
const REFUSALS: [&str; 3] = ["REFUSED/S", "REFUSED", "WHY"];
const CLIENT_HEADER: [&str; 7] = [
    "REFUSED CLIENT",
    "POD",
    "DIALLED",
    "WHY",
    "PACKETS",
    "LAST",
    "BY",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Column {
    #[default]
    New,
    Open,
    /// With the abandoned ones
    Unanswered,
    Refused,
}

impl Column {
    /// What is going on now counts for more than the total.
    fn rank(self, sum: &Sum) -> (f64, u64) {
        match self {
            Self::New => (sum.new_per_second, sum.new),
            Self::Open => (0.0, sum.open),
            Self::Unanswered => (0.0, sum.stuck()),
            Self::Refused => (sum.refused_per_second, sum.all_refused()),
        }
    }

    fn sort<T>(self, rows: &mut [T], sum: fn(&T) -> &Sum) {
        rows.sort_by(|a, b| {
            let ((a_rate, a_total), (b_rate, b_total)) = (self.rank(sum(a)), self.rank(sum(b)));
            b_rate.total_cmp(&a_rate).then(b_total.cmp(&a_total))
        });
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub sort_by: Column,
    pub all: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Top {
    time: Timestamp,
    nodes_asked: usize,
    nodes_answered: usize,
    services: Vec<ServiceRow>,
    endpoints: Vec<EndpointRow>,
    clients: Vec<ClientRow>,
    omitted_clients: usize,
    unconfirmed: Vec<Group<Remark>>,
    /// The nodes on which something did not fit.
    incomplete: Vec<Group<Remark>>,
    /// Why these are still the figures of an earlier round.
    pub outdated: Option<String>,
    #[serde(skip)]
    scope: Scope,
    #[serde(skip)]
    layout: Layout,
}

#[derive(Debug, Serialize)]
struct ServiceRow {
    service: String,
    #[serde(flatten)]
    sum: Sum,
}

#[derive(Debug, Serialize)]
struct EndpointRow {
    address: SocketAddr,
    protocol: String,
    pod: Option<String>,
    node: Option<String>,
    /// Otherwise it has gone, and only its connections are left.
    listed: bool,
    #[serde(flatten)]
    sum: Sum,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ClientRow {
    #[serde(flatten)]
    client: Client,
    sender: Option<Sender>,
    refused_by: String,
}

impl Top {
    pub fn new(
        time: Timestamp,
        scope: &Scope,
        outcomes: &[(&str, Result<()>)],
        totals: &Totals,
        layout: Layout,
    ) -> Self {
        let errors = outcomes.iter();
        let errors = errors.filter_map(|(node, it)| Some((*node, it.as_ref().err()?.to_string())));
        Self {
            time,
            nodes_asked: outcomes.len(),
            nodes_answered: outcomes.len() - errors.clone().count(),
            services: Vec::new(),
            endpoints: Vec::new(),
            clients: Vec::new(),
            omitted_clients: 0,
            unconfirmed: remarks(errors),
            incomplete: totals.gaps(),
            outdated: None,
            scope: scope.clone(),
            layout,
        }
    }

    pub fn add_services(&mut self, totals: Totals) {
        for (service, ServiceSum { sum, .. }) in totals.services {
            self.services.push(ServiceRow { service, sum });
        }
        self.layout.sort_by.sort(&mut self.services, |row| &row.sum);
    }

    pub fn add_service(
        &mut self,
        service: &Service,
        slices: &[Slice],
        mut total: ServiceSum,
        senders: &HashMap<IpAddr, Sender>,
    ) {
        self.services.push(ServiceRow {
            service: service.id(),
            sum: total.sum,
        });
        let mut listed = HashMap::new();
        for ((port, address), endpoint) in service.listings(slices) {
            let key = (address, port.protocol.clone());
            total.endpoints.entry(key.clone()).or_default();
            listed.insert(key, endpoint);
        }
        for (key, sum) in total.endpoints {
            let endpoint = listed.get(&key);
            self.endpoints.push(EndpointRow {
                address: key.0,
                protocol: key.1,
                pod: endpoint.and_then(|it| Some(it.pod.as_ref()?.name.clone())),
                node: endpoint.and_then(|it| it.node.clone()),
                listed: endpoint.is_some(),
                sum,
            });
        }
        self.layout
            .sort_by
            .sort(&mut self.endpoints, |row| &row.sum);
        self.omitted_clients = total.omitted_clients;
        for (refused_by, client) in total.clients {
            self.clients.push(ClientRow {
                sender: senders.get(&client.address).cloned(),
                client,
                refused_by,
            });
        }
    }

    pub fn is_whole(&self) -> bool {
        self.unconfirmed.is_empty() && self.outdated.is_none()
    }

    /// A row that is left out must not hide a fault.
    fn point_to_hidden<'a>(page: &mut Page, hidden: impl Iterator<Item = &'a Sum> + Clone) {
        let stuck = hidden.clone().filter(|sum| sum.stuck() > 0).count();
        if stuck > 0 {
            let text = format!(
                "  {stuck} of those with unanswered or abandoned connections: --sort-by=unanswered"
            );
            page.line(Tone::Warning.on(text));
        }
        let refusing = hidden.filter(|sum| sum.refused_per_second > 0.0).count();
        if refusing > 0 {
            let text = format!("  {refusing} of those with recent refusals: --sort-by=refused");
            page.line(Tone::Warning.on(text));
        }
    }
}

fn warning_unless_zero(number: u64) -> Span {
    match number {
        0 => Tone::Plain.on(number),
        _ => Tone::Warning.on(number),
    }
}

fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".to_owned(),
        ..0.1 => "<0.1".to_owned(),
        ..99.95 => format!("{per_second:.1}"),
        _ => format!("{per_second:.0}"),
    }
}

fn connections(sum: &Sum) -> [Span; CONNECTIONS.len()] {
    [
        rate(sum.new_per_second).into(),
        Tone::Plain.on(sum.new),
        Tone::Plain.on(sum.open),
        warning_unless_zero(sum.unanswered),
        warning_unless_zero(sum.abandoned),
    ]
}

impl ServiceRow {
    fn cells(&self) -> Vec<Span> {
        let sum = &self.sum;
        let reasons = sum.refused.iter().sorted_by_key(|&(_, count)| count).rev();
        let mut cells = vec![Span::from(&self.service)];
        cells.extend(connections(sum));
        cells.extend([
            rate(sum.refused_per_second).into(),
            warning_unless_zero(sum.all_refused()),
            reasons.map(|(why, _)| why).join(", ").into(),
        ]);
        cells
    }
}

impl EndpointRow {
    fn cells(&self) -> Vec<Span> {
        let without_pod = if self.listed {
            "-"
        } else {
            "(no longer listed)"
        };
        let mut cells = vec![
            format!("{}/{}", self.address, self.protocol).into(),
            self.pod.as_deref().unwrap_or(without_pod).into(),
            self.node.as_deref().unwrap_or("-").into(),
        ];
        cells.extend(connections(&self.sum));
        cells
    }
}

impl ClientRow {
    fn cells(&self) -> Vec<Span> {
        let client = &self.client;
        let sender = match &self.sender {
            Some(Sender::Pod(name)) => name.clone(),
            Some(Sender::Node(name)) => format!("(the node {name})"),
            None => "-".to_owned(),
        };
        vec![
            Tone::Plain.on(client.address),
            sender.into(),
            format!("{}/{}", client.destination, client.protocol).into(),
            Tone::Warning.on(client.reason),
            Tone::Plain.on(client.packets),
            format!("{:.0} s ago", client.seconds_ago).into(),
            Span::from(&self.refused_by),
        ]
    }
}

impl Report for Top {
    fn add_to(&self, page: &mut Page) {
        let nodes = count(self.nodes_asked, "node");
        let time = self.time.strftime("%H:%M:%S UTC");
        let (scope, answered) = (&self.scope, self.nodes_answered);
        let title = format!("Connections to {scope}, on {answered} of {nodes}, at {time}");
        page.line(Tone::Strong.on(title));
        if let Some(why) = &self.outdated {
            page.line(Tone::Bad.on(format!("These figures are old: {why}")));
        }
        if self.services.is_empty() && answered > 0 {
            page.line("No Service has had any since the agents started.");
        }
        let most = match self.layout.all {
            true => usize::MAX,
            false => Page::MOST_ITEMS,
        };
        let header = [&["SERVICE"], &CONNECTIONS[..], &REFUSALS].concat();
        let rows = self.services.iter().map(ServiceRow::cells);
        page.abridged_table(&header, rows.collect(), most);
        Self::point_to_hidden(page, self.services.iter().skip(most).map(|row| &row.sum));

        let header = [&["ENDPOINT", "POD", "NODE"], &CONNECTIONS[..]].concat();
        let rows = self.endpoints.iter().map(EndpointRow::cells);
        page.abridged_table(&header, rows.collect(), most);
        Self::point_to_hidden(page, self.endpoints.iter().skip(most).map(|row| &row.sum));

        let rows = self.clients.iter().map(ClientRow::cells);
        page.abridged_table(&CLIENT_HEADER, rows.collect(), most);
        if self.omitted_clients > 0 {
            let more = self.omitted_clients;
            page.line(Tone::Faint.on(format!("  {more} with fewer packets are left out")));
        }
        page.list(Tone::Warning.on("Not everything fitted:"), &self.incomplete);
        page.list(Tone::Bad.on("Nodes that are left out:"), &self.unconfirmed);
    }
}
