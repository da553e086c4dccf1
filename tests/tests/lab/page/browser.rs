//! Headless Chromium on a lab host, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use lb_tests::{Host, wait_until};
use serde_json::{Value, json};

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    calls: u64,
    /// Uncaught exceptions, and whatever the browser logged as an error.
    pub errors: Vec<Value>,
}

impl Browser {
    /// Every name under `.test` leads to the host's loopback address.
    pub fn start(host: &Host) -> Self {
        // The protocol uses descriptors 3 and 4. Chromium has no sandbox for root, and a lab runs as root.
        let script = "exec chromium --headless --no-sandbox --disable-gpu --hide-scrollbars --no-first-run --no-proxy-server \
            --disable-background-networking --disable-component-update --remote-debugging-pipe \
            --host-resolver-rules='MAP *.test 127.0.0.1' --user-data-dir=profile 3<&0 4>&1 </dev/null >chromium.log 2>&1";
        let mut command = host.command("sh");
        command
            .args(["-c", script])
            .current_dir(host.dir())
            .env("HOME", host.dir())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, replies, session: None, calls: 0, errors: Vec::new() };
        let target =
            browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.session =
            Some(
                browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))
                    ["sessionId"]
                    .take(),
            );
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.resize(1440, 1090);
        browser
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.process.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "Chromium exited");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["level"] == "error"
            {
                self.errors.push(message);
            }
        }
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        self.call(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}),
        );
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
        self.wait(&format!("location.href === '{url}' && document.readyState === 'complete'"));
    }

    pub fn eval(&mut self, script: &str) -> Value {
        self.call(
            "Runtime.evaluate",
            json!({"expression": script, "returnByValue": true, "awaitPromise": true}),
        )["result"]["value"]
            .take()
    }

    #[track_caller]
    pub fn wait(&mut self, condition: &str) {
        wait_until(condition, || self.eval(condition) == true);
    }

    #[track_caller]
    pub fn wait_text(&mut self, text: &str) {
        self.wait(&format!("document.body.innerText.includes({})", json!(text)));
    }

    /// Presses `Tab`, `Enter` or one character's key.
    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            character => (0, character),
        };
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code}),
            );
        }
    }

    pub fn type_text(&mut self, text: &str) {
        text.chars().for_each(|character| self.press(&character.to_string()));
    }

    #[track_caller]
    pub fn tab_to(&mut self, label: &str) {
        wait_until(&format!("the keyboard reaches {label:?}"), || {
            self.press("Tab");
            self.eval("document.activeElement.ariaLabel ?? document.activeElement.textContent")
                == label
        });
    }

    /// Saves the view as `target/screenshots/NAME.png`, for a person to look over.
    pub fn screenshot(&mut self, name: &str) {
        let encoded = self.call("Page.captureScreenshot", json!({}))["data"].take();
        let bytes = self.eval(&format!("[...atob({encoded})].map((byte) => byte.charCodeAt(0))"));
        let directory = lb_tests::binary().with_file_name("../screenshots");
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(
            directory.join(format!("{name}.png")),
            serde_json::from_value::<Vec<u8>>(bytes).unwrap(),
        )
        .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It exits when its pipe closes, and takes its helper processes with it.
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}
