use super::super::saved::decode;
use super::*;

/// As the first release with the file wrote it.
const VERSION_1: &str = include_str!("kubernetes.json");

#[test]
fn file_of_version_1_serves_as_it_did() {
    let mut cluster = FakeCluster::new(POOL, "sync: {key: at-least-sixteen-characters}");
    cluster.state = (*decode(VERSION_1.as_bytes()).unwrap()).clone();
    let plan = cluster.plan();
    let service = plan.config.service("a/web:80").unwrap();
    assert_eq!((&service.vips[..], service.backends[0].weight), (&[ip("198.18.0.200")][..], 2));
    assert_eq!(
        (plan.updates, &plan.config.sync.as_ref().unwrap().peers),
        (vec![], &vec![ip("198.18.0.3")])
    );
}

#[test]
fn torn_file_or_one_of_a_later_version_is_not_used() {
    assert!(decode(&VERSION_1.as_bytes()[..200]).is_none());
    assert!(decode(VERSION_1.replace("\"version\": 1", "\"version\": 2").as_bytes()).is_none());
}
