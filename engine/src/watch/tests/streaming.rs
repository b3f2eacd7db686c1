//! Streaming lists, and the ordinary ones that take their place.

use super::*;

#[test]
fn every_kind_of_server_is_listed_soon_and_without_a_failure() {
    for (streaming, seconds, requests, fallbacks) in [
        (Streaming::Offered, 1, 1, 0),
        (Streaming::Refused, 1, 3, 1),
        (Streaming::Failing, 1, 3, 1),
        (Streaming::Ignored, 6, 3, 1),
    ] {
        for mut bench in benches(20) {
            bench.run(30 * SECOND);
            bench.server.streaming = streaming;
            bench.inject(Fault::Compact);
            bench.write(3);
            let before = bench.client.requests;
            for _ in 0..seconds {
                bench.run(SECOND);
                assert!(bench.client.is_current, "{streaming:?}");
            }
            assert_eq!(&bench.mirror, bench.server.objects(), "{streaming:?}");
            // Before those came the question for the version, and the watch that got the 410.
            assert_eq!(
                bench.client.requests - before,
                2 + requests,
                "{streaming:?}"
            );
            assert_eq!(bench.client.fallbacks, fallbacks, "{streaming:?}");
            bench.assert_watching();
        }
    }
}

#[test]
fn a_server_is_asked_to_stream_again_after_it_has_not() {
    for mut bench in benches(20) {
        for streaming in [Streaming::Refused, Streaming::Offered] {
            bench.server.streaming = streaming;
            bench.inject(Fault::Compact);
            bench.run(30 * SECOND);
        }
        assert_eq!((bench.lists, bench.client.fallbacks), (3, 1));
    }
}

#[test]
fn lists_that_end_early_change_nothing() {
    for mut bench in benches(20) {
        let before = bench.mirror.clone();
        bench.inject(Fault::ShortLists);
        bench.inject(Fault::Compact);
        bench.run(Fault::LENGTH / 2);
        assert!(bench.client.fallbacks > 1);
        assert!(!bench.client.is_current);
        assert_eq!((bench.lists, &bench.mirror), (1, &before));
    }
}

/// Its streaming list has brought the object `a`.
fn streaming(now: Instant) -> Watcher<u32> {
    let mut watcher = watcher(900 * SECOND, now);
    assert!(matches!(watcher.request(now), Request::Stream(_)));
    watcher.note_open(now);
    watcher.take_event(object("a", Ok(Some(7))), stamp(now));
    assert_eq!(outputs(&mut watcher), "[]");
    watcher
}

#[test]
fn a_bad_object_blocks_no_other() {
    let now = Instant::now();
    let mut watcher = streaming(now);
    watcher.take_event(object("b", Err("nonsense".to_owned())), stamp(now));
    watcher.take_event(object("c", Ok(Some(8))), stamp(now));
    watcher.take_event(Event::InitialEventsEnd("3".to_owned()), stamp(now));
    assert!(matches!(watcher.output(), Some(Output::Current)));
    let Some(Output::Change(Change::Replace(objects), None)) = watcher.output() else {
        panic!("no list");
    };
    let objects = Vec::from_iter(objects.into_iter().map(|(_, object)| object));
    assert_eq!(objects, [Some(7), None, Some(8)]);
}

#[test]
fn an_event_that_no_list_has_calls_for_an_ordinary_list() {
    let now = Instant::now();
    for event in [
        object("a", Ok(Some(8))),
        Event::Deletion(ObjectName::new("", "a"), "3".to_owned()),
        Event::Bookmark("3".to_owned()),
    ] {
        let mut watcher = streaming(now);
        watcher.take_event(event, stamp(now));
        // These were in the same bytes.
        watcher.take_event(object("b", Ok(Some(9))), stamp(now));
        watcher.take_event(Event::InitialEventsEnd("4".to_owned()), stamp(now));
        assert_eq!(outputs(&mut watcher), "[]");
        assert!(matches!(watcher.request(now), Request::List));
    }
}

#[test]
fn objects_that_keep_being_added_do_not_keep_a_list_open() {
    let start = Instant::now();
    let mut watcher = streaming(start);
    let mut now = start;
    while watcher.deadline().is_some_and(|deadline| now < deadline) {
        assert!(now - start <= 150 * SECOND);
        watcher.take_event(object(&format!("{now:?}"), Ok(Some(1))), stamp(now));
        watcher.note_bytes(now);
        now += SECOND;
    }
    assert!(now - start >= 90 * SECOND);
    watcher.wake(now);
    assert!(matches!(watcher.request(now), Request::List));
}

#[test]
fn a_busy_server_gets_its_pause_and_no_ordinary_list() {
    let now = Instant::now();
    let mut watcher = streaming(now);
    watcher.fail(Cause::Refused(429, Some(2 * SECOND)), String::new(), now);
    assert_eq!(outputs(&mut watcher), "[Failed]");
    let Request::Wait(until) = watcher.request(now) else {
        panic!("no pause");
    };
    assert!(until >= now + 2 * SECOND);
    assert!(matches!(watcher.request(until), Request::Reload));
    assert!(matches!(watcher.request(until), Request::Stream(_)));
}
