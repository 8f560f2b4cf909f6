#include "actors/worker/grammars.h"

#include "runtime/guide/guides.h"

namespace troupe {

Grammars::Grammars(const Actor& owner, std::vector<std::string> command)
    : owner_(owner), command_(std::move(command)) {}

Grammars::~Grammars() = default;

void Grammars::find_guide(const std::string& front, uint64_t request, wire::Job job,
                          Callback<std::shared_ptr<Guide>> done) {
  if (command_.empty()) return done(Failure{FailureKind::invalid, "this worker runs no grammars"});
  if (!guides_)
    guides_ = std::make_unique<Guides>(
        GuideOptions{command_, std::clamp(owner_.network.platform().cores() / 4, 1, 8)});
  Callback<Vocabulary> go_on = [this, grammar = std::move(job.grammar),
                                share = Share{job.tenant, job.tenant_weight},
                                done = std::move(done)](Result<Vocabulary> vocabulary) mutable {
    if (!vocabulary.ok()) return done(vocabulary.failure());
    done(guides_->guide(vocabulary.value(), std::move(grammar), share));
  };
  const std::string& hash = job.vocabulary;
  if (const Vocabulary* known = vocabularies_.use(hash)) return go_on(*known);
  if (!fetching_.wait(hash, std::move(go_on))) return;
  owner_.ask<wire::Vocabulary>(
      front, wire::ToFront(wire::AskVocabulary{request}), 1min,
      [this, hash](Result<wire::Vocabulary> answer) {
        // The cause may be this request's alone, and the others that wait must try again.
        if (!answer.ok())
          return fetching_.finish(hash, Failure{FailureKind::unavailable, answer.failure().message});
        const Vocabulary vocabulary = guides_->add_vocabulary(std::move(answer.value().packed));
        vocabularies_.put(hash, vocabulary, vocabulary->memory_bytes());
        fetching_.finish(hash, vocabulary);
      });
}

}  // namespace troupe
