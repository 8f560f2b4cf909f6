#pragma once

#include "actors/front/gates.h"
#include "actors/front/lane.h"
#include "actors/front/names.h"
#include "actors/front/tokenizers.h"
#include "actors/front/usage_meter.h"
#include "runtime/policy/waiting_limit.h"

namespace troupe {

// A front's open requests. It takes each through its tenant's gate, its name and its tokenizer to a lane.
class Generations {
 public:
  // The other parts of the front.
  struct Parts {
    Names& names;
    Tokenizers& tokenizers;
    UsageMeter& usage;
    const int& max_context;
    std::function<void(const Errand&)> on_drop;
  };

  Generations(const Actor& front, Parts parts);

  // Any thread may call these two. Tokens go straight to the lanes, so that no call waits behind them.
  void advance(const std::string& worker, wire::Step step) const;
  void notify(const LostPeer& lost) const;

  void open(const Sender& from, wire::Generate order);
  void cancel(const GroupKey& key);
  void cancel_all(const std::string& client);
  // Carries out a steering order on this front, and then answers.
  void obey(const Sender& from, const wire::SetGates& news);
  // Refuses new requests. The others go on despite any pause, since no resume may reach this node.
  void close();

  int count() const { return static_cast<int>(groups_.size()); }
  // Removes from `contents` those that no open request uses.
  void keep_used(std::vector<std::string>& contents) const;
  void pack_vocabulary(uint64_t request, Callback<wire::Vocabulary> done);
  void check_invariants() const {
    expect(!groups_.empty() || waiting_.total() == 0, "only open requests wait");
  }

  Gates gates;

 private:
  // A client's request with its n answers. Once it has a version, that version counts as in use.
  struct Group {
    client::Request request;  // until it is prepared
    std::string id;
    std::string handle;
    ErrandPointer errand;
    wire::Version version;
    TextPointer text;
    uint64_t first_id = 0;  // of its first answer; a multiple of kMaxChoices
    int waiting = 0;        // how many answers have no token yet
    int open = 0;           // how many are in its lane
    bool at_gate = false;   // it came in a pause, and its name has not been looked up
    Course course = Course::run;

    const std::string& tenant() const { return errand->caller.tenant; }
  };

  template <class T>
  Callback<T> step_of(const GroupKey& key, void (Generations::*step)(const GroupKey&, Group&, T&));
  void resolve(const GroupKey& key, Group& group);
  void resolved(const GroupKey& key, Group& group, wire::Versions& live);
  void found_text(const GroupKey& key, Group& group, TextPointer& text);
  void tokenized(const GroupKey& key, Group& group, Encoded& encoded);
  void count_down(const GroupKey& key, int stopped_waiting, int ended);
  Lane& lane_of(uint64_t request) const { return *lanes_[request / kMaxChoices % lanes_.size()]; }

  std::vector<GroupKey> keys_where(const std::function<bool(const Group&)>& chosen) const;
  void steer(const GroupKey& key, Course course);
  void flow_changed(const wire::Gate& gate);
  int abort(const client::Steering& order);
  void answer_when_idle(const std::string& tenant);

  const Actor& front_;
  const Parts parts_;
  WaitingLimit waiting_;
  std::map<GroupKey, Group> groups_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::map<std::string, std::vector<Sender>> pausing_;  // by tenant: who waits for its requests to finish
  uint64_t last_first_id_ = 0;
  bool closed_ = false;
};

}  // namespace troupe
