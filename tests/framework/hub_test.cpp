// Fetching from a server that the test starts, and that misbehaves on request.
#include "framework/zoo/hub.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "data/files.hpp"
#include "support/scratch.hpp"

namespace cortado::framework {
namespace {

using test::expect_error;

// The long example of FIPS 180-2.
const std::string kContent(1000000, 'a');
const HubFile kFile{"some/model", "weights.bin", kContent.size(),
                    "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"};
const std::string kTarget = "/some/model/resolve/main/weights.bin";

std::string reply_with(const std::string& body, size_t promised) {
  return fmt::format("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{}",
                     promised, body);
}

class Hub : public testing::Test {
 protected:
  void SetUp() override {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    ASSERT_TRUE(bind(listener_, generic, size) == 0 && listen(listener_, 16) == 0 &&
                getsockname(listener_, generic, &size) == 0);
    server = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    for (const char* name :
         {"HF_HUB_OFFLINE", "http_proxy", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"})
      set(name, "");
    set("HF_ENDPOINT", server + "/");
    set("CORTADO_CACHE_DIR", "cache");
    answer(kTarget, reply_with(kContent, kContent.size()));
  }

  ~Hub() override {
    shutdown(listener_, SHUT_RDWR);
    if (thread_.joinable()) thread_.join();
    close(listener_);
    for (const auto& [name, value] : saved_)
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void set(const std::string& name, const std::string& value) {
    const char* before = std::getenv(name.c_str());
    saved_.try_emplace(name, before == nullptr ? std::nullopt : std::optional<std::string>(before));
    setenv(name.c_str(), value.c_str(), 1);
  }
  void answer(const std::string& target, const std::string& reply) {
    const std::lock_guard lock(mutex_);
    replies_[target] = reply;
  }
  void start() {
    thread_ = std::thread([this] {
      for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0; close(client))
        serve(client);
    });
  }
  int requests() {
    const std::lock_guard lock(mutex_);
    return requests_;
  }
  // In the file's folder, but for its lock.
  static std::vector<std::string> kept() {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator("cache/hub/some/model")) {
      if (entry.path().extension() != ".lock") names.push_back(entry.path().filename());
    }
    return names;
  }

  std::string server;

 private:
  void serve(int client) {
    std::string request;
    for (char next = 0; !request.ends_with("\r\n\r\n") && read(client, &next, 1) == 1;)
      request += next;
    const size_t start = request.find(' ') + 1;
    const std::lock_guard lock(mutex_);
    ++requests_;
    const auto found = replies_.find(request.substr(start, request.find(' ', start) - start));
    const std::string reply =
        found != replies_.end() ? found->second : "HTTP/1.1 404 Not Found\r\n\r\n";
    send(client, reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  test::ScratchFolder folder_;
  const int listener_ = socket(AF_INET, SOCK_STREAM, 0);
  std::map<std::string, std::optional<std::string>> saved_;
  std::mutex mutex_;
  std::map<std::string, std::string> replies_;
  int requests_ = 0;
  std::thread thread_;
};

TEST_F(Hub, AFileIsFetchedOnceAndThenServesOffline) {
  answer(kTarget,
         "HTTP/1.1 302 Found\r\nConnection: close\r\nLocation: /store\r\nContent-Length: "
         "5\r\n\r\nmoved");
  answer("/store", reply_with(kContent, kContent.size()));
  start();
  fetch({kFile});
  fetch({kFile});
  set("HF_HUB_OFFLINE", "1");
  fetch({kFile});
  EXPECT_EQ(requests(), 2);
  EXPECT_TRUE(data::read_file("cache/hub/some/model/weights.bin") == kContent);
}

TEST_F(Hub, ABadDownloadLeavesNothingBehind) {
  const std::string half = kContent.substr(0, kContent.size() / 2);
  const std::pair<std::string, std::string> cases[] = {
      {reply_with(half, kContent.size()), "500000 bytes"},
      {"HTTP/1.1 200 OK\r\n\r\n" + half, "the server sent 500000 of its 1000000 bytes"},
      {reply_with(kContent + "a", kContent.size() + 1), "more than its 1000000 bytes"},
      {reply_with(kContent.substr(1) + "b", kContent.size()), ", not " + kFile.sha256},
      {"HTTP/1.1 503 Busy\r\n\r\n", "503"}};
  start();
  for (const auto& [reply, cause] : cases) {
    answer(kTarget, reply);
    expect_error([] { fetch({kFile}); }, cause);
    EXPECT_TRUE(kept().empty()) << cause;
  }
  answer(kTarget, reply_with(kContent, kContent.size()));
  fetch({kFile});
  EXPECT_EQ(kept(), std::vector<std::string>{"weights.bin"});
}

TEST_F(Hub, OfflineItSaysWhichFilesToPutWhere) {
  HubFile second = kFile;
  second.name = "second.bin";
  set("HF_HUB_OFFLINE", "true");
  start();
  expect_error(
      [&] { fetch({kFile, second}); },
      fmt::format("save {0}{1} as cache/hub/some/model/weights.bin and "
                  "{0}/some/model/resolve/main/second.bin as cache/hub/some/model/second.bin",
                  server, kTarget));
  std::filesystem::create_directories("cache/hub/some/model");
  test::put_file(kFile.path(), kContent);
  test::put_file(second.path(), kContent.substr(1));
  expect_error([&] { fetch({kFile, second}); }, "second.bin: the copy in the cache is damaged");
  test::put_file(second.path(), kContent);
  fetch({kFile, second});
  EXPECT_EQ(requests(), 0);
}

TEST_F(Hub, ADamagedCopyIsReplaced) {
  start();
  fetch({kFile});
  test::put_file(kFile.path(), "b" + kContent.substr(1));
  fetch({kFile});
  EXPECT_TRUE(data::read_file(kFile.path()) == kContent);
}

TEST_F(Hub, AProxyIsUsed) {
  // A proxy is asked for the whole address.
  answer(server + kTarget, reply_with(kContent, kContent.size()));
  answer(kTarget, "HTTP/1.1 403 Forbidden\r\n\r\n");
  set("http_proxy", server);
  start();
  fetch({kFile});
  EXPECT_TRUE(data::read_file(kFile.path()) == kContent);
}

TEST_F(Hub, ACacheThatCannotBeWrittenIsNamedBeforeAnyDownload) {
  test::put_file("cache", "a file");
  start();
  expect_error([] { fetch({kFile}); }, "set CORTADO_CACHE_DIR to a writable folder");
  EXPECT_EQ(requests(), 0);
}

TEST_F(Hub, ProcessesThatFetchAtOnceShareOneDownload) {
  std::vector<pid_t> children;
  for (int i = 0; i < 4; ++i) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() > 0) continue;
    try {
      fetch({kFile});
      _exit(data::read_file(kFile.path()) == kContent ? 0 : 1);
    } catch (const Error&) {
      _exit(2);
    }
  }
  // The first request waits for an answer while the others catch up.
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  start();
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(requests(), 1);
  EXPECT_EQ(kept(), std::vector<std::string>{"weights.bin"});
}

}  // namespace
}  // namespace cortado::framework
