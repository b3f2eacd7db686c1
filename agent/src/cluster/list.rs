//! Lists one kind of object, in pages. Each list is a consistent one: no cache answers before it has caught up.

use bytes::Bytes;
use sluice_engine::routing::ObjectName;
use sluice_engine::watch::Comparison;
use sluice_proto::kubernetes::{self, ListDecoder, ListMeta, Object};

use super::client::{Client, Error, PATIENCE, next_chunk};
use super::convert::Resource;
use crate::config::Config;

const PAGE_SIZE: u32 = 500;

/// Hands over each object as it arrives, and returns the list's version once it is whole.
pub async fn all<T: Resource>(
    client: &Client,
    config: &Config,
    mut each: impl FnMut(Bytes),
) -> Result<String, Error> {
    let mut token = String::new();
    loop {
        let page = page::<T>(client, config, PAGE_SIZE, &token, &mut each).await?;
        if page.continue_token.is_empty() {
            return Ok(page.resource_version);
        }
        token = page.continue_token;
    }
}

/// Shows a whole list to a comparison.
pub async fn compare<T: Resource>(
    client: &Client,
    config: &Config,
    mut comparison: Comparison,
) -> Result<Comparison, Error> {
    let see = |encoded: Bytes| {
        if let Ok(Object { metadata }) = kubernetes::decode(encoded.clone()) {
            let name = ObjectName::new(&metadata.namespace, &metadata.name);
            comparison.see_object(&name, &metadata.resource_version, &encoded);
        }
    };
    let version = all::<T>(client, config, see).await?;
    comparison.see_list_version(&version);
    Ok(comparison)
}

/// The server's current version, for the price of one object.
pub async fn version<T: Resource>(client: &Client, config: &Config) -> Result<String, Error> {
    let page = page::<T>(client, config, 1, "", drop).await?;
    Ok(page.resource_version)
}

async fn page<T: Resource>(
    client: &Client,
    config: &Config,
    limit: u32,
    token: &str,
    mut each: impl FnMut(Bytes),
) -> Result<ListMeta, Error> {
    let path = path::<T>(
        config,
        &[("limit", &limit.to_string()), ("continue", token)],
    );
    let mut body = client.get(&path).await?;
    let mut decoder = ListDecoder::default();
    while let Some(chunk) = next_chunk(&mut body, PATIENCE).await? {
        decoder.push(&chunk);
        while let Some(item) = decoder.next_item()? {
            each(item);
        }
    }
    Ok(decoder.finish()?)
}

pub fn path<T: Resource>(config: &Config, parameters: &[(&str, &str)]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(T::selector(config));
    query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
    format!("{}/{}?{}", T::API, T::PLURAL, query.finish())
}
