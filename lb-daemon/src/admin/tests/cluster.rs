//! A cluster's services in the API, the CSV and the metrics.

use super::*;

const SHARER: &str = "/api/v1/services/default%2Fweb:80%2Fudp";

#[test]
fn service_that_shares_backends_counts_its_node_sets() {
    let (metrics, csv) = (metrics::render(&sample()), csv::render(&sample()));
    for line in [
        r#"fairlead_service_backends{service="default/web:80/udp"} 1"#,
        r#"fairlead_service_backends_up{service="default/web:80/udp"} 1"#,
        r#"fairlead_service_shares_backends{service="default/web:80/udp",node_set="nodes:dsr:udp:hash"} 1"#,
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line} is not in {metrics}");
    }
    let row = csv.lines().find(|it| it.starts_with("default/web:80/udp,BACKEND,")).unwrap();
    assert!(row.contains(",UP,100,1,0,"), "{row}");
    assert!(!csv.contains("nodes:dsr:udp:hash,FRONTEND"), "{csv}");
}

#[test]
fn metrics_have_the_cluster_only_with_its_section() {
    let mut status = sample();
    let text = metrics::render(&status);
    for line in [
        "fairlead_kubernetes_synced 0",
        "fairlead_kubernetes_pending_services 1",
        r#"fairlead_kubernetes_pool_addresses{pool="default"} 21"#,
        r#"fairlead_kubernetes_pool_used_addresses{pool="default"} 1"#,
        r#"fairlead_kubernetes_warnings{reason="NoPool"} 1"#,
    ] {
        assert!(text.lines().any(|it| it == line), "{line} is not in {text}");
    }
    status.kubernetes = None;
    assert!(!metrics::render(&status).contains("\nfairlead_kubernetes"));
}

#[test]
fn name_with_slashes_is_found_and_leads_to_its_node_set() {
    let admin = TestServer::new("admin_from: 127.0.0.1");
    assert_eq!(admin.status_of(&format!("GET {SHARER}"), &[]), 200);
    assert_eq!(admin.status_of("GET /api/v1/flows?service=default/web:80/udp", &[]), 200);
    let (status, response) = admin.send(&format!("GET {SHARER}/backends/node-1"), &[], "");
    assert!(status == 200 && response.contains("198.18.0.21"), "{response}");
    let (status, response) = admin.send("GET /api/v1/services/default/web:80/udp", &[], "");
    assert!(status == 404 && response.contains("%2F"), "{response}");
}
