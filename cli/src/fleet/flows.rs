//! Follows the connections that one pod opens, on its node.

use std::net::IpAddr;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use sluice_proto::admin::FlowLine;

use super::Node;
use super::admin::Admin;
use super::lines::Lines;
use crate::context::Context;
use crate::error::Result;

/// It ends after its first error.
pub type NewFlows = BoxStream<'static, Result<FlowLine>>;

/// Returns once the node's kernel reports.
pub async fn follow(context: &Context, node: &Node, source: IpAddr) -> Result<NewFlows> {
    let path = format!("/v1/flows?source={source}&follow=true");
    let admin = Admin::open(context, node).await?;
    let mut lines = Lines::open(admin, &path, "the flows").await?;
    lines.next::<FlowLine>().await?;
    let flows = stream::try_unfold(lines, async |mut lines| {
        Ok(Some((lines.next().await?, lines)))
    });
    Ok(flows.fuse().boxed())
}
