//! A backend's reply to an HTTP check.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::time::Instant;

use crate::{Target, block_on, texts};
use lb_core::model::Check;
use lb_daemon::fuzz_api::http_check;

pub const CHECK_REPLY: Target = Target {
    name: "check_reply",
    run: reply,
    seeds: || {
        texts(&[
            "HTTP/1.0 200 OK\r\n\r\nok",
            "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n ok\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
        ])
    },
};

fn reply(bytes: &[u8]) -> bool {
    static CHECK: LazyLock<Arc<Check>> = LazyLock::new(|| {
        let file = "interface: e\nservices: [{name: a, vips: 198.18.0.1, port: 1, \
                    check: {type: http, expect_status: 200, expect_body: ok}}]";
        lb_config::parse(file, "f").unwrap().config.services[0].check.clone().into()
    });
    let (ours, mut theirs) = duplex(bytes.len() + 1024);
    let backend = async {
        theirs.read_u8().await.unwrap();
        theirs.write_all(bytes).await.and(theirs.shutdown().await).unwrap();
    };
    let deadline = Instant::now() + Duration::from_secs(60);
    let check = http_check(ours, ([198, 18, 0, 11], 1).into(), CHECK.clone(), deadline);
    let ((passed, code, reason), ()) = block_on(async { tokio::join!(check, backend) });
    assert_ne!(code, "L7TOUT", "the check outlasted a closed connection");
    assert!(reason.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()));
    let says = |text: &[u8]| bytes.windows(text.len()).any(|part| part == text);
    assert!(!passed || says(b" 200") && says(b"o") && says(b"k"));
    passed
}
