use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

#[derive(Message)]
struct List {
    #[prost(message, required, tag = "1")]
    metadata: ListMeta,
    #[prost(bytes = "vec", repeated, tag = "2")]
    items: Vec<Vec<u8>>,
}

fn wrap(raw: Vec<u8>) -> Vec<u8> {
    [MAGIC, &Envelope { raw: raw.into() }.encode_to_vec()].concat()
}

fn list(items: &[Vec<u8>]) -> Vec<u8> {
    let metadata = ListMeta {
        resource_version: "7".into(),
        continue_token: String::new(),
    };
    let items = items.to_vec();
    wrap(List { metadata, items }.encode_to_vec())
}

fn watch(objects: &[Vec<u8>]) -> Vec<u8> {
    let frame = |object: &Vec<u8>| {
        let raw = wrap(object.clone()).into();
        let frame = Frame {
            r#type: "ADDED".into(),
            object: RawExtension { raw },
        };
        let length = u32::try_from(frame.encoded_len()).unwrap();
        [&length.to_be_bytes()[..], &frame.encode_to_vec()].concat()
    };
    objects.iter().flat_map(frame).collect()
}

fn read_list(body: &[u8], chunk: usize) -> Result<(Vec<Bytes>, ListMeta), Error> {
    let (mut decoder, mut items) = (ListDecoder::default(), Vec::new());
    for chunk in body.chunks(chunk) {
        decoder.push(chunk);
        while let Some(item) = decoder.next_item()? {
            items.push(item);
        }
    }
    Ok((items, decoder.finish()?))
}

fn read_watch(body: &[u8], chunk: usize) -> Result<Vec<WatchEvent>, Error> {
    let (mut decoder, mut events) = (WatchDecoder::default(), Vec::new());
    for chunk in body.chunks(chunk) {
        decoder.push(chunk);
        while let Some(event) = decoder.next_event()? {
            events.push(event);
        }
    }
    decoder.finish().map(|()| events)
}

fn objects() -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec(vec(any::<u8>(), 0..300), 1..5)
}

proptest! {
    #[test]
    fn chunking_does_not_matter(objects in objects(), chunk in 1..400usize) {
        let (items, metadata) = read_list(&list(&objects), chunk).unwrap();
        prop_assert_eq!(&items, &objects);
        prop_assert_eq!(metadata.resource_version, "7");
        let events: Vec<_> = items.into_iter().map(WatchEvent::Added).collect();
        prop_assert_eq!(read_watch(&watch(&objects), chunk).unwrap(), events);
    }

    #[test]
    fn a_list_cut_anywhere_is_an_error(objects in objects(), cut: prop::sample::Index) {
        let body = list(&objects);
        let result = read_list(&body[..cut.index(body.len())], 64);
        prop_assert!(matches!(result, Err(Error::Truncated)));
    }

    #[test]
    fn corruption_yields_no_more_bytes_than_arrived(
        objects in objects(),
        at: prop::sample::Index,
        byte: u8,
    ) {
        for mut body in [list(&objects), watch(&objects)] {
            *at.get_mut(&mut body) = byte;
            let items = read_list(&body, 64).map(|(items, _)| items).unwrap_or_default();
            prop_assert!(items.iter().map(Bytes::len).sum::<usize>() <= body.len());
            prop_assert!(read_watch(&body, 64).unwrap_or_default().len() <= objects.len());
        }
    }
}

#[test]
fn an_oversized_object_is_refused_from_its_header() {
    let length = MAX_OBJECT_BYTES + 1;
    let frame = u32::try_from(length).unwrap().to_be_bytes();
    assert!(matches!(read_watch(&frame, 4), Err(Error::TooLarge(n)) if n == length));

    let mut body = MAGIC.to_vec();
    for length in [2 * length, length] {
        body.push(0x12);
        prost::encode_length_delimiter(length, &mut body).unwrap();
    }
    assert!(matches!(read_list(&body, 64), Err(Error::TooLarge(n)) if n == length));
}

#[test]
fn json_is_not_taken_for_a_list() {
    let result = read_list(br#"{"items": []}"#, 64);
    assert!(matches!(result, Err(Error::NotProtobuf)));
}
